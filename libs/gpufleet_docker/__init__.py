"""A small client of the Docker Engine."""
