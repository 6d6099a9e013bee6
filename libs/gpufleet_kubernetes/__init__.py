"""Kubernetes nodes as instances."""
