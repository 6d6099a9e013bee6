"""What each instance has to do with drivers, worked out once for each of its revisions."""

import asyncio
from collections import Counter
from typing import NamedTuple

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_drivers.platforms import Platform, cards, platform_of
from gpufleet_inventory.drivers.expected import CODES
from gpufleet_inventory.view import View
from gpufleet_rpc.errors import NotFoundError, quoted

REBOOT_CODE = "driver_library_mismatch"
_INSTANCES_A_TURN = 100


class Trouble(NamedTuple):
    code: str
    message: str
    # Empty if it is the whole host's.
    vendor: str


class Host(NamedTuple):
    name: str
    fleet: str
    revision: int
    # How many cards of each.
    platforms: Counter[Platform]
    troubles: list[Trouble]
    # It may have cards that it does not list.
    is_unsure: bool
    lacks_nvidia_driver: bool


class Census:
    def __init__(self, view: View) -> None:
        self._view = view
        self._by_id: dict[str, Host] = {}

    async def hosts(self, fleet: str) -> list[Host]:
        """In order of name."""
        by_id, fresh = {}, 0
        for instance in [entry.instance for entry in self._view.after_name("")]:
            host = self._by_id.get(instance.id)
            if host is None or host.revision != instance.revision:
                host, fresh = _host(instance), fresh + 1
                if fresh % _INSTANCES_A_TURN == 0:
                    await asyncio.sleep(0)
            by_id[instance.id] = host
        self._by_id = by_id
        hosts = [each for each in by_id.values() if fleet in ("", each.fleet)]
        if fleet and not hosts:
            raise NotFoundError(f"No instance is in a fleet named {quoted(fleet)}.")
        return hosts


def _host(instance: Instance) -> Host:
    info = instance.info
    nvidia_codes = {each.code for each in info.problems if each.vendor == "nvidia"}
    return Host(
        instance.name,
        instance.fleet,
        instance.revision,
        Counter(platform_of(card, info) for card in cards(info)),
        [Trouble(p.code, p.message, p.vendor) for p in info.problems if p.code in (REBOOT_CODE, *CODES)],
        is_unsure=not instance.HasField("info") or bool(nvidia_codes),
        lacks_nvidia_driver="driver_missing" in nvidia_codes
        and not any(each.vendor == "nvidia" and each.version for each in info.drivers),
    )
