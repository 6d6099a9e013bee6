"""The record of a node's device, shared by the code that discovers devices and assigns pods to them."""

from dataclasses import dataclass

from gpufleet_kubernetes.dialects import Description


@dataclass(frozen=True)
class Device:
    """One card or slice on a node, with its health and the pods that hold it."""

    id: str
    model: Description
    is_healthy: bool = True
    # A DRA driver's hard taints on it.
    taints: tuple[str, ...] = ()
    is_for_vms: bool = False
    # The card that a MIG slice is part of, where that is told.
    card: "Device | None" = None
    pci_address: str | None = None
    # The pods that hold it through a ResourceClaim.
    holders: tuple[str, ...] = ()
    # What HAMi or Volcano hands out of it: shares, memory in its own unit, and percent of the cores.
    shares: int = 1
    memory: int = 0
    cores: int = 0

    @property
    def is_usable(self) -> bool:
        return self.is_healthy and not self.taints
