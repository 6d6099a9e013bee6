"""Derives events from each change to the fleet, stores them with it, and delivers them."""
