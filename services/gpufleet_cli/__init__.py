"""The gpufleet command. Internal."""
