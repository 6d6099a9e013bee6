"""The gateway: the inventory's API as JSON over HTTP. Internal."""
