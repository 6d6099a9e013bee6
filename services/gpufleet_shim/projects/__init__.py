"""Projects of containers: their plan and rollout, `run`, and their logs."""
