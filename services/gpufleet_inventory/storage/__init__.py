"""What the inventory stores, in SQLite or PostgreSQL."""
