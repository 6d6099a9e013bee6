"""The gateway, which serves the inventory's API as JSON over HTTP. This package is internal."""
