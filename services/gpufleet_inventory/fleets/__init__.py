"""Manages the applied fleets, and follows their Kubernetes clusters."""
