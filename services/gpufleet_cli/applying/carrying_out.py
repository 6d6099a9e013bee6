"""Working through a plan's hosts side by side."""

import asyncio
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from gpufleet.client import Client
from gpufleet.errors import GpufleetError
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_cli.applying import asking, removing, settling
from gpufleet_cli.applying.plan import Plan
from gpufleet_cli.applying.roster import Roster
from gpufleet_cli.applying.work import Outcome, Work
from gpufleet_ssh.builds import Build
from gpufleet_ssh.connections import Connections
from gpufleet_ssh.host_keys import HostKeys

_AT_ONCE = 32
_ONLINE_SECONDS = 40.0
_PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class Choices:
    yes: bool
    force: bool
    wheels: Path | None = None


async def change_hosts(
    client: Client, plan: Plan, instances: list[Instance], build: Build, choices: Choices
) -> list[Outcome]:
    hosts, outcomes, places = plan.file.hosts, [], asyncio.Semaphore(_AT_ONCE)

    async def attempt(outcome: Outcome, action: Callable[[Outcome], Awaitable[None]]) -> None:
        outcomes.append(outcome)
        async with places:
            try:
                await action(outcome)
            except GpufleetError as error:
                outcome.end("failed", str(error))

    known = HostKeys(
        asking.accept_key if choices.yes else asking.ask_about_key, (each.ssh for each in instances)
    )
    async with Connections(known) as connections:
        roster = Roster(client, plan.file, instances)
        work = Work(
            roster, connections, client.get_public_keys(), build, choices.wheels, plan.file.inline_key
        )
        await asyncio.gather(
            *(
                attempt(Outcome(host.destination), functools.partial(settling.settle, work, host))
                for host in hosts
            )
        )
        # Only now is it known whether an address that left the file is back under another.
        await asyncio.gather(
            *(
                attempt(
                    Outcome(each.ssh.destination, instance=each.name),
                    functools.partial(removing.remove, work, each, force=choices.force),
                )
                for each in plan.leaving
                if not roster.has_moved(each)
            )
        )
    return outcomes


def wait_until_online(client: Client, fleet: str, outcomes: list[Outcome]) -> list[Instance]:
    """Returns the fleet's instances. A host that stays away has failed."""
    awaited = _settled(outcomes)
    deadline = time.monotonic() + _ONLINE_SECONDS
    while True:
        instances = list(client.list_instances(fleet=fleet))
        late = [each for each in instances if each.name in awaited and not _is_seen(each)]
        if not late or time.monotonic() > deadline:
            break
        time.sleep(_PAUSE_SECONDS)
    for instance in late:
        awaited[instance.name].end(
            "failed", f"Its shim runs, but is not online. {instance.status_message}".strip()
        )
    return instances


def warn_of_shared_hardware(outcomes: list[Outcome], instances: list[Instance]) -> None:
    """Two accounts of one machine each get a shim, and neither knows what the other has handed out."""
    owners = defaultdict(list)
    for instance in instances:
        for each in instance.info.accelerators if instance.info.boot_id else ():
            owners[instance.info.boot_id, each.id].append(instance.name)
    settled = _settled(outcomes)
    for names in owners.values():
        for name, other in itertools.permutations(names, 2):
            if name in settled:
                settled[name].warn(
                    f"It has the same accelerators as {other}, whose shim has another account or state "
                    "folder on that machine. They are counted and offered twice, so remove one of the two."
                )


def _settled(outcomes: list[Outcome]) -> dict[str, Outcome]:
    return {each.instance: each for each in outcomes if each.result not in ("failed", "removed", "duplicate")}


def _is_seen(instance: Instance) -> bool:
    return instance.status == INSTANCE_STATUS_ONLINE and instance.HasField("info")
