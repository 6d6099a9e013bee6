"""Asks every vendor side by side, and joins what they found into one snapshot."""

import contextlib
import copy
import functools
import resource
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import gpufleet
from gpufleet.common.v1.health_pb2 import Health
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.usage_pb2 import AcceleratorUsage, Usage
from gpufleet_accelerators import (
    amd,
    containers,
    health,
    history,
    host,
    intel,
    limits,
    neuron,
    nvidia,
    problems,
    tenstorrent,
    topology,
    tpu,
)
from gpufleet_accelerators.children import Children
from gpufleet_accelerators.findings import Findings, Use
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.replay import open_machine
from gpufleet_accelerators.settings import Settings

Probe = Callable[[Machine, Findings], None]

PROBES: dict[str, Probe] = {
    "amd": amd.probe,
    "aws": neuron.probe,
    "google": tpu.probe,
    "intel": intel.probe,
    "nvidia": nvidia.probe,
    "tenstorrent": tenstorrent.probe,
}


@dataclass(frozen=True)
class Snapshot:
    info: InstanceInfo
    health: Health
    # Accelerators that are listed only because they were seen before.
    gone_ids: tuple[str, ...] = ()
    # What it cost to make, the tools included.
    cpu_seconds: float = 0
    # The compute processes of each accelerator for which they are known.
    usage: Usage = field(default_factory=Usage)


class Detector:
    """Detects one host, again and again. It starts no probe while the vendor's last one is stuck."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.children = Children()
        self._threads: dict[str, threading.Thread] = {}

    def detect(self, previous: InstanceInfo | None = None) -> Snapshot:
        """`previous` supplies the facts that a failed probe cannot, and shows what has gone missing."""
        return self.inspect(open_machine(self.settings, self.children), previous)

    def inspect(self, machine: Machine, previous: InstanceInfo | None = None) -> Snapshot:
        cpu_before = _cpu_seconds()
        info = host.describe(machine)
        info.shim_version = gpufleet.__version__
        vendors = self._probe_all(machine)
        use = self._read_use(machine, vendors)
        gone_ids: list[str] = []
        for findings in vendors:
            limits.cap_findings(findings)
            topology.add_numa_nodes(machine, findings)
            if previous is not None:
                gone_ids += history.recall(findings, previous, same_boot=previous.boot_id == info.boot_id)
            health.withdraw_faulty(findings)
            info.accelerators.extend(findings.accelerators)
            # A module that is loaded and drives nothing does not make a GPU host.
            if findings.driver and (findings.accelerators or findings.is_incomplete):
                info.drivers.append(findings.driver)
            info.problems.extend(findings.problems)
            info.links.extend(topology.links(machine, findings))
        verdict = health.judge(vendors)
        info.problems.extend(containers.problems(machine, info.accelerators))
        info.problems.sort(key=lambda problem: -problem.severity)
        usage = Usage(
            accelerators=[
                AcceleratorUsage(accelerator_id=each.id, holders=use[each.id])
                for each in info.accelerators
                if each.id in use and each.id not in gone_ids
            ]
        )
        for message in (info, verdict, usage):
            limits.cap_text(message)
        cost = _cpu_seconds() - cpu_before + sum(findings.cpu_seconds for findings in vendors)
        return Snapshot(info, verdict, tuple(gone_ids), cost, usage)

    def stop(self) -> None:
        """Kills the tools that are running. Any thread may call it."""
        self.children.stop()

    def _probe_all(self, machine: Machine) -> list[Findings]:
        vendors = [Findings(vendor) for vendor in PROBES]
        jobs = {findings.vendor: functools.partial(_probe, machine, findings) for findings in vendors}
        finished = self._side_by_side(jobs, machine.deadline)
        return [findings if findings.vendor in finished else _abandon(findings) for findings in vendors]

    def _read_use(self, machine: Machine, vendors: list[Findings]) -> Use:
        readable = {
            f"{each.vendor} use": each for each in vendors if each.use_readers and not each.is_incomplete
        }
        found: dict[str, list[Use]] = {name: [] for name in readable}
        jobs = {name: functools.partial(_call_readers, readable[name], found[name]) for name in readable}
        finished = self._side_by_side(jobs, machine.deadline)
        return {key: holders for name in finished for use in found[name] for key, holders in use.items()}

    def _side_by_side(self, jobs: Mapping[str, Callable[[], None]], deadline: float) -> list[str]:
        """Returns the names of the jobs that ran to their end."""
        fresh = [name for name in jobs if not self._is_running(name)]
        for name in fresh:
            # A daemon, because a read of sysfs can hang for good.
            self._threads[name] = threading.Thread(target=jobs[name], daemon=True)
            self._threads[name].start()
        for name in fresh:
            self._threads[name].join(max(0, deadline - time.monotonic()))
        return [name for name in fresh if not self._is_running(name)]

    def _is_running(self, name: str) -> bool:
        return name in self._threads and self._threads[name].is_alive()


def _probe(machine: Machine, findings: Findings) -> None:
    try:
        PROBES[findings.vendor](machine, findings)
    except Exception as error:
        findings.report(problems.probe_crashed(error))
    findings.cpu_seconds = time.thread_time()


def _call_readers(findings: Findings, found: list[Use]) -> None:
    for read in findings.use_readers:
        # Use that cannot be read is unknown, which is no fault of the host's.
        with contextlib.suppress(Exception):
            found.append(read())
    findings.cpu_seconds += time.thread_time()


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


def _abandon(findings: Findings) -> Findings:
    """What a stuck probe has found so far, out of its reach."""
    so_far = copy.deepcopy(findings)
    so_far.report(problems.probe_timeout(f"The kernel does not answer about {findings.vendor} devices."))
    return so_far
