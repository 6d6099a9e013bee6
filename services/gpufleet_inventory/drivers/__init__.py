"""Reports the fleet's driver versions, their drift, and what they can run."""
