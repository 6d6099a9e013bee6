"""What the inventory stores in SQLite or PostgreSQL, and its copy of that in memory."""
