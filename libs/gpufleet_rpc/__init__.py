"""Servers, channels, credentials, errors, retries and logging. Internal."""
