"""The fleet's hosts: adding them, watching their shims, and calling those."""
