"""Finds a host's accelerators, drivers and faults. Internal."""
