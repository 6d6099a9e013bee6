"""What the fleet could give a request."""
