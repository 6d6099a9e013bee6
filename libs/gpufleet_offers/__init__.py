"""Parses GPU specs, finds the offers that satisfy them, and selects accelerators on a host."""
