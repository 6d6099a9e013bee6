"""What `gpufleet apply` and `gpufleet delete` do: read the file, plan, and carry the plan out."""
