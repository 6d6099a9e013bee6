"""The inventory: knows the fleet. Internal."""
