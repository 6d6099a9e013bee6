"""Decides what runs where, and asks the shims for it."""
