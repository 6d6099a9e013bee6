"""The short names that people type."""

from gpufleet_accelerators.names import nvidia, others


def short_name(raw: str, vendor: str = "nvidia") -> str | None:
    """From a tool's product, a Kubernetes label or a cloud's name. None if it names no product."""
    return nvidia.short_name(raw) if vendor == "nvidia" else others.short_name(raw, vendor)
