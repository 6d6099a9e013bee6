"""Takes files from callers, and passes them on to shims."""
