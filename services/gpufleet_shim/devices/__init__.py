"""Who holds each accelerator: the allocator and its checkpoint."""
