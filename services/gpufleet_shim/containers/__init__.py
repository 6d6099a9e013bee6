"""The shim's containers, on one Docker Engine."""

from gpufleet_shim.containers.service import Containers

__all__ = ["Containers"]
