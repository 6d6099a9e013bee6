"""What the shim serves: its gRPC services, the state that they report, and `/metrics`."""
