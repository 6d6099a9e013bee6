"""Stores the inventory's state in SQLite or PostgreSQL, and caches it in memory."""
