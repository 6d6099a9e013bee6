"""Formats the commands' output for people."""
