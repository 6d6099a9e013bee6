"""Implements `gpufleet apply` and `gpufleet delete`: reads the file, makes a plan and executes it."""
