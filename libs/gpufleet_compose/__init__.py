"""Compose files as projects."""
