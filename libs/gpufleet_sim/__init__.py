"""Simulated hardware for the demo, tests and benchmarks. Internal."""
