"""Reads dstack's task files as jobs, and submits them for `gpufleet apply`."""
