"""Finds the hosts that could satisfy a request for accelerators."""
