"""The queue: jobs from their submission to their logs."""
