"""Files that travel between a person and a host."""
