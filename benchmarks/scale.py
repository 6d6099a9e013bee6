"""The inventory with a large fleet: at rest, as hosts change, across a restart, and when they fall silent."""

import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Result
from benchmarks.large_fleet import LargeFleet

SIZES = (100, 1000, 10_000)
# A ratio to a bare program is judged from this size. Below it, what any process costs hides the hosts.
FULL_SIZE = 10_000
# Three rounds of pings and the check for renewals, or one round in a smaller fleet.
REST_SECONDS, SHORT_REST_SECONDS = 60, 20
CHANGES = 1000
CHANGES_PER_SECOND = 50


def at_rest(fleet: LargeFleet) -> Iterator[Result]:
    # A fleet that is in use has its indexes built.
    for path in ("/v1/instances?page_size=1000", "/v1/offers", "/v1/drivers", "/metrics"):
        with fleet.http_get(path) as response:
            response.read()
    seconds = REST_SECONDS if len(fleet.hosts) >= FULL_SIZE else SHORT_REST_SECONDS
    version, cpu_before = fleet.database.version(), sum(fleet.inventory.cpu_times()[:4])
    time.sleep(seconds)
    cpu = sum(fleet.inventory.cpu_times()[:4]) - cpu_before
    if fleet.database.version() != version:
        raise RuntimeError("The inventory wrote to its database while nothing changed.")
    kib = (fleet.inventory.memory_info().rss - fleet.bytes_when_empty) / len(fleet.hosts) / 1024
    bare_kib = fleet.sweep.bytes_a_host / 1024
    yield Result("At rest, memory a host", kib, bare_kib, "bare grpc.aio", "KiB", _at_full_size(fleet, 2))
    yield Result("At rest, CPU, with no writes", 100 * cpu / seconds, 100, "one core", "%", 0.1)


def change(fleet: LargeFleet) -> Iterator[Result]:
    hosts = random.Random(0).sample(fleet.hosts, min(CHANGES, len(fleet.hosts)))
    due: dict[str, float] = {}
    delays: list[float] = []

    def cordon(number: int) -> None:
        # From when it was due, so that a stall counts against every change that it holds up.
        due[hosts[number].name] = moment = start + number / CHANGES_PER_SECOND
        time.sleep(max(0, moment - time.monotonic()))
        fleet.cordon(hosts[number], reason)

    reason = f"at {time.time()}"
    with fleet.watching() as changed, ThreadPoolExecutor(8) as threads:
        start = time.monotonic()
        cordons = threads.map(cordon, range(len(hosts)))
        while len(delays) < len(hosts):
            instance = next(changed)
            if instance["usage"].get("cordon_reason") == reason and instance["name"] in due:
                delays.append(1000 * (time.monotonic() - due.pop(instance["name"])))
        list(cordons)
    percentiles = statistics.quantiles(delays, n=100, method="inclusive")
    yield Result("A change at the gateway, median", percentiles[49], 1000, "the limit", "ms", None)
    yield Result("A change at the gateway, p99", percentiles[98], 1000, "the limit", "ms", 1)


def restart(fleet: LargeFleet) -> Iterator[Result]:
    sweep = fleet.sweep.seconds
    fleet.kill_inventory()
    with fleet.reconnecting():
        start = time.monotonic()
        fleet.start_inventory()
        instances = fleet.client.list_instances()
        first, first_listed = next(instances), time.monotonic() - start
        if sum(len(instance.info.accelerators) for instance in (first, *instances)) != 8 * len(fleet.hosts):
            raise RuntimeError("The first listing after a restart lacks stored facts.")
        listed = time.monotonic() - start
    reconnected = time.monotonic() - start
    yield Result("Restart, first page of stored facts", first_listed, sweep, "bare sweep", "s", None)
    yield Result("Restart, all stored facts listed", listed, sweep, "bare sweep", "s", None)
    yield Result("Restart, all reconnected", reconnected, sweep, "bare sweep", "s", _at_full_size(fleet, 4))


def adding(fleet: LargeFleet) -> Iterator[Result]:
    """Removes every host and adds it again, with and without a name. Joined shims cannot be added."""
    sweep, target = fleet.sweep.seconds, _at_full_size(fleet, 4)
    for named in () if fleet.joined else (True, False):
        start = time.monotonic()
        fleet.remove_all()
        if named:
            yield Result("Removing all", time.monotonic() - start, sweep, "bare sweep", "s", None)
        fleet.wait_until_shims_rest()
        start = time.monotonic()
        fleet.add_all(named=named)
        fleet.wait_until_all_online()
        seconds = time.monotonic() - start
        if [instance.name for instance in fleet.client.list_instances()] != [
            host.name for host in fleet.hosts
        ]:
            raise RuntimeError("Some hosts did not get their own names.")
        yield Result(
            f"Adding all {'with' if named else 'without'} names", seconds, sweep, "bare sweep", "s", target
        )


def silence(fleet: LargeFleet) -> Iterator[Result]:
    """The worst case: every host at once, and one of them just after it was last heard."""
    waiting = {host.name for host in fleet.hosts}
    with fleet.watching() as changed:
        fleet.cordon(fleet.hosts[-1], f"at {time.time()}")
        next(changed)
        with fleet.frozen():
            start = time.monotonic()
            while waiting:
                if (instance := next(changed))["status"] == "INSTANCE_STATUS_UNREACHABLE":
                    waiting.discard(instance["name"])
            seconds = time.monotonic() - start
    yield Result("All silent, the last unreachable", seconds, 45, "the limit", "s", 1)


def _at_full_size(fleet: LargeFleet, target: float) -> float | None:
    return target if len(fleet.hosts) >= FULL_SIZE else None
