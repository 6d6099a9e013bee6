"""Reserving accelerators."""
