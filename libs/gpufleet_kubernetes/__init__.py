"""Reads a Kubernetes cluster's nodes and reports them as instances."""
