"""The speed targets, each beside a baseline from the same run."""
