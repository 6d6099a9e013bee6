"""Checks GPU drivers against CUDA versions, image requirements and version ranges."""
