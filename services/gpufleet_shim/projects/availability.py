"""Refuses a plan for ports and devices that the host cannot give.

The code of these refusals tells the inventory that nothing has run, and that another host may do.
"""

import asyncio
from collections import defaultdict

from gpufleet_rpc.errors import ResourceExhaustedError, quoted
from gpufleet_shim.projects.plan import Change, Observed, Plan
from gpufleet_shim.runtimes.docker import engine_machine
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.ports import Port


async def check_devices(host: Host, plan: Plan) -> None:
    for change in (change for change in plan.changes if change.starts):
        for path in change.spec.other_devices(host):
            if await asyncio.to_thread(engine_machine.lacks, host, path):
                raise ResourceExhaustedError(
                    f"{change.service.name} needs the device {quoted(path)}, which this host lacks."
                )


async def check_ports(host: Host, plan: Plan, observed: Observed) -> None:
    starting = [change for change in plan.changes if change.starts and change.spec.wanted_ports]
    if not starting:
        return
    leaving = [*plan.outgoing, *(change.old for change in plan.changes if change.old and change.restarts)]
    names, taken = {container.name for container in leaving}, _Taken()
    for name, ports in observed.ports.items():
        for port in () if name in names else ports:
            taken.add(port, f"the container {name}")
    # What a container on the host's network listens on cannot be told from the host's own.
    if not any(container.is_running and "host" in container.networks for container in leaving):
        # The engine itself listens on each published port.
        published = [port for ports in observed.ports.values() for port in ports]
        for port in await asyncio.to_thread(engine_machine.listeners, host):
            if not any(map(port.collides_with, published)):
                taken.add(port, "a process of the host")
    for change in starting:
        taken.check(change)
        # Services may follow one another on a port, as a job and a server do. Replicas run together.
        if change.service.name not in plan.jobs or len(change.service.replicas) > 1:
            for choices in change.spec.wanted_ports:
                if len(choices) == 1:
                    taken.add(choices[0], change.record.name)


class _Taken:
    def __init__(self) -> None:
        self._by_number: dict[int, list[tuple[Port, str]]] = defaultdict(list)

    def add(self, port: Port, holder: str) -> None:
        self._by_number[port.published].append((port, holder))

    def check(self, change: Change) -> None:
        for choices in change.spec.wanted_ports:
            if all(map(self._holder, choices)):
                first, last = choices[0], choices[-1]
                number = f"{first.published}" + (f"-{last.published}" if last != first else "")
                raise ResourceExhaustedError(
                    f"{change.record.name} cannot publish the port {number}/{first.protocol}, which is in "
                    f"use by {self._holder(first)}. Publish it on another port."
                )

    def _holder(self, wanted: Port) -> str:
        others = self._by_number.get(wanted.published, ())
        return next((holder for port, holder in others if port.collides_with(wanted)), "")
