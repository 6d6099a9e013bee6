"""The shim: knows one host. Internal."""
