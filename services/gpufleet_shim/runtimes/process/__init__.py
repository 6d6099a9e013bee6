"""Runs jobs as plain processes, each under a supervisor that outlives the shim."""
