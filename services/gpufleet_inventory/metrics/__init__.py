"""Serves the fleet's metrics and its hosts' sensor readings."""
