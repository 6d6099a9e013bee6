"""The runtimes that work runs in, and the protocols that they implement."""
