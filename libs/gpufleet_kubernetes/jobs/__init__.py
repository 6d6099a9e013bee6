"""Runs executions as `batch/v1` Jobs in one namespace."""
