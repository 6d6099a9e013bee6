"""Backs up and restores an inventory's database, of either kind, and its keys."""

from gpufleet_inventory.store.backups.copying import Summary, back_up, restore

__all__ = ["Summary", "back_up", "restore"]
