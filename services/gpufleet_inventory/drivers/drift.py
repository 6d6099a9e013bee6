"""Detects driver drift by grouping hosts by driver version and comparing the groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import date
from typing import NamedTuple

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING
from gpufleet.inventory.v1.driver_service_pb2 import DriverFinding, DriverGroup
from gpufleet_drivers import tables
from gpufleet_drivers.platforms import NVIDIA, Platform
from gpufleet_drivers.versions import Version, cuda_text, numbers
from gpufleet_inventory.drivers.census import REBOOT_CODE, Host

_SEVERITIES = {"odd_driver": SEVERITY_INFO, "reboot_needed": SEVERITY_ERROR}


class Key(NamedTuple):
    """What the hosts of one driver group have in common."""

    fleet: str
    vendor: str
    model: str
    order: Version
    version: str
    # Windows and Jetsons number their drivers in their own ways.
    system: str

    @property
    def position(self) -> str:
        """Text that sorts as the key does."""
        order = ".".join(f"{part:09}" for part in self.order)
        return "\0".join((self.fleet, self.vendor, self.model, order, self.version, self.system))


class Drift:
    """Groups hosts by fleet, GPU model and driver version, and finds what stands out in each group."""

    def __init__(self, hosts: Iterable[Host]) -> None:
        self._hosts: dict[Key, dict[str, Host]] = defaultdict(dict)
        self._platforms: dict[Key, Counter[Platform]] = defaultdict(Counter)
        keys: dict[tuple[str, Platform], Key] = {}
        for host in hosts:
            for platform, count in (host.platforms or ({Platform(): 0} if host.troubles else {})).items():
                if (key := keys.get((host.fleet, platform))) is None:
                    key = keys[host.fleet, platform] = _key(host.fleet, platform)
                self._hosts[key][host.name] = host
                self._platforms[key][platform] += count
        # The names of the hosts with each version, by fleet, vendor, system and model. None is any model.
        self._peers: dict[tuple[object, ...], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for key, members in self._hosts.items():
            for model in (key.model, None) if key.version else ():
                self._peers[key.fleet, key.vendor, key.system, model][key.version].update(members)

    def by_position(self) -> dict[str, Key]:
        return {key.position: key for key in self._hosts}

    def group(self, key: Key, sample_size: int, today: date) -> DriverGroup:
        names, platforms = list(self._hosts[key]), self._platforms[key]
        cuda = max(platform.cuda for platform in platforms) if key.vendor == NVIDIA else ()
        concerned: dict[tuple[str, str], list[str]] = defaultdict(list)
        for host in self._hosts[key].values():
            for finding in _about_host(host, key.vendor):
                concerned[finding].append(host.name)
        concerned |= dict.fromkeys(self._about_version(key, today), names)
        return DriverGroup(
            fleet=key.fleet,
            vendor=key.vendor,
            model=key.model or None,
            version=key.version or None,
            cuda_version=cuda_text(cuda) if cuda else None,
            host_count=len(names),
            hosts=names[:sample_size],
            accelerator_count=platforms.total(),
            findings=[
                DriverFinding(
                    code=code,
                    severity=_SEVERITIES.get(code, SEVERITY_WARNING),
                    message=message,
                    host_count=len(hosts),
                    hosts=hosts[:sample_size],
                )
                for (code, message), hosts in concerned.items()
            ],
        )

    def _about_version(self, key: Key, today: date) -> Iterator[tuple[str, str]]:
        if (key.vendor, key.system) == (NVIDIA, "linux") and (ended := tables.end_of_life(key.order, today)):
            yield "driver_end_of_life", ended
        if not key.version:
            return
        # A model may need a driver of its own, so its hosts are compared with each other where they can be.
        peers, what = self._peers[key.fleet, key.vendor, key.system, key.model], key.model or key.vendor
        if sum(map(len, peers.values())) == 1:
            peers, what = self._peers[key.fleet, key.vendor, key.system, None], key.vendor
        usual = max(peers, key=lambda version: (len(peers[version]), numbers(version), version))
        if usual != key.version and len(peers[usual]) == len(peers[key.version]):
            yield "odd_driver", f"As many of the fleet's {what} hosts have the newer driver {usual}."
        elif usual != key.version:
            share = f"{len(peers[usual])} of {sum(map(len, peers.values()))}"
            yield "odd_driver", f"The usual driver of the fleet's {what} hosts is {usual}, on {share}."


def _key(fleet: str, platform: Platform) -> Key:
    system = "wsl" if platform.wsl else "jetson" if platform.is_jetson else "linux"
    return Key(fleet, platform.vendor, platform.model, numbers(platform.driver), platform.driver, system)


def _about_host(host: Host, vendor: str) -> Iterator[tuple[str, str]]:
    for trouble in host.troubles:
        if trouble.code != REBOOT_CODE:
            yield trouble.code, trouble.message
        elif not vendor or trouble.vendor in ("", vendor):
            yield "reboot_needed", f"A reboot would finish an upgrade. {trouble.message}"
