"""What the host has and what runs on it, as detected in the background."""
