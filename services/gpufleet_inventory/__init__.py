"""The inventory service, which tracks the fleet's hosts and schedules work on them. Internal."""
