"""Extracts each instance's driver facts, and caches them until the instance changes."""

from collections import Counter
from typing import NamedTuple

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_drivers.platforms import Platform, cards, platform_of
from gpufleet_inventory.hosts.expectations import CODES
from gpufleet_inventory.store.derived_index import DerivedIndex
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc.errors import NotFoundError, quoted

REBOOT_CODE = "driver_library_mismatch"


class Trouble(NamedTuple):
    """A driver-related problem on a host."""

    code: str
    message: str
    # Empty if it is the whole host's.
    vendor: str


class Host(NamedTuple):
    """One host's GPU platforms and driver problems."""

    name: str
    fleet: str
    # How many cards of each.
    platforms: Counter[Platform]
    troubles: list[Trouble]
    # It may have cards that it does not list.
    is_unsure: bool
    lacks_nvidia_driver: bool


class _HostsById(dict[str, Host]):
    def put(self, instance_id: str, instance: Instance) -> None:
        self[instance_id] = _host(instance)

    def remove(self, instance_id: str) -> None:
        self.pop(instance_id, None)


class Census:
    """The driver facts of every host."""

    def __init__(self, cache: InstanceCache) -> None:
        self._by_id = DerivedIndex(cache, _HostsById)

    async def hosts(self, fleet: str) -> list[Host]:
        """In order of name."""
        known = (await self._by_id.current()).values()
        hosts = sorted((host for host in known if fleet in ("", host.fleet)), key=lambda host: host.name)
        if fleet and not hosts:
            raise NotFoundError(f"No instance is in a fleet named {quoted(fleet)}.")
        return hosts


def _host(instance: Instance) -> Host:
    info = instance.info
    nvidia_codes = {problem.code for problem in info.problems if problem.vendor == "nvidia"}
    return Host(
        instance.name,
        instance.fleet,
        Counter(platform_of(card, info) for card in cards(info)),
        [Trouble(p.code, p.message, p.vendor) for p in info.problems if p.code in (REBOOT_CODE, *CODES)],
        is_unsure=not instance.HasField("info") or bool(nvidia_codes),
        lacks_nvidia_driver="driver_missing" in nvidia_codes
        and not any(driver.vendor == "nvidia" and driver.version for driver in info.drivers),
    )
