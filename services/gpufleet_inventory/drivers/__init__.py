"""The fleet's drivers: their drift, what they run, and what is expected of them."""
