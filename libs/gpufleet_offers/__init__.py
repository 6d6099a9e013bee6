"""GPU specs, and the offers that satisfy them."""
