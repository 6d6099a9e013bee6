"""Containers and Compose projects: the inventory chooses the hosts, and their shims do the rest."""

from gpufleet_inventory.projects.service import Projects

__all__ = ["Projects"]
