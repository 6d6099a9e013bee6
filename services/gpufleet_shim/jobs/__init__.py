"""Runs jobs: supervises their executions, and keeps their records and logs."""
