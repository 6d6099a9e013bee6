"""The fleet's counts, and the readings of its hosts."""
