"""A small asyncio client of the Docker Engine's API."""
