"""Keeps what must outlast a restart of the shim: its state files, and its answers to requests."""
