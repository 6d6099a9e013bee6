"""Keeps the files that callers have sent, for builds, binds and jobs."""
