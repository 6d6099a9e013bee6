"""Adds and removes the fleet's hosts, and watches and calls their shims."""
