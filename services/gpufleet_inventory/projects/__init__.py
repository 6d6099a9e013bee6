"""Containers and Compose projects: `run`, `deploy`, `down`, `ps` and `logs`."""
