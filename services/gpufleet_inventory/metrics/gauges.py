"""Defines the fleet's gauges, and what one instance contributes to each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet.common.v1 import health_pb2, problem_pb2, usage_pb2
from gpufleet.inventory.v1 import instance_pb2
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.kubernetes_pb2 import SHARING_VIRTUAL_MACHINES
from gpufleet_offers.devices import Device, devices
from gpufleet_rpc.errors import printable

MAX_LABEL_LENGTH = 100
_UNKNOWN = "unknown"


def _words(values: list[tuple[str, int]], prefix: str) -> dict[int, str]:
    return {number: name.removeprefix(prefix).lower() for name, number in values if number}


_STATUSES = _words([*instance_pb2.InstanceStatus.items()], "INSTANCE_STATUS_")
_HEALTHS = _words([*health_pb2.HealthStatus.items()], "HEALTH_STATUS_")
_STATES = _words([*usage_pb2.AcceleratorState.items()], "ACCELERATOR_STATE_")
_SEVERITIES = _words([*problem_pb2.Severity.items()], "SEVERITY_")


@dataclass(frozen=True, eq=False)
class Definition:
    """A gauge's name, description and labels."""

    name: str
    description: str
    # Hosts and users choose the values of these, so they are capped.
    open_labels: tuple[str, ...]
    # A last label whose values come from a short list. It is kept past the cap, for alerts to go by.
    closed_label: str = ""
    # Its values that are reported even as zero.
    always: tuple[str, ...] = ()


INSTANCES = Definition(
    "gpufleet_instances", "Hosts, by status.", ("fleet",), "status", (*_STATUSES.values(),)
)
HEALTH = Definition(
    "gpufleet_instance_health", "Hosts, by health.", ("fleet",), "health", (*_HEALTHS.values(), _UNKNOWN)
)
GPUS = Definition(
    "gpufleet_gpus",
    "Accelerators, by state.",
    ("fleet", "vendor", "model"),
    "state",
    (*_STATES.values(), "unreachable"),
)
DRIVERS = Definition(
    "gpufleet_driver_info", "Hosts that run a driver.", ("fleet", "vendor", "version", "cuda_version")
)
PROBLEMS = Definition("gpufleet_problems", "Problems that hosts have.", ("fleet", "code"), "severity")
ALL = (INSTANCES, HEALTH, GPUS, DRIVERS, PROBLEMS)


class Mark(NamedTuple):
    """An increment of one to a gauge, with its label values."""

    gauge: Definition
    open_values: tuple[str, ...]
    closed_value: str


def marks(instance: Instance) -> Iterator[Mark]:
    def mark(gauge: Definition, *values: str, closed: str = "") -> Mark:
        return Mark(gauge, (instance.fleet[:MAX_LABEL_LENGTH], *map(_label, values)), closed)

    is_online = instance.status == instance_pb2.INSTANCE_STATUS_ONLINE
    yield mark(INSTANCES, closed=_STATUSES.get(instance.status, _UNKNOWN))
    yield mark(HEALTH, closed=_HEALTHS.get(instance.health.status, _UNKNOWN) if is_online else _UNKNOWN)
    told = {use.accelerator_id: use.state for use in instance.usage.accelerators}
    for device in devices(instance):
        state = _STATES.get(told.get(device.accelerator.id, 0)) or _untold_state(instance, device)
        yield mark(GPUS, device.kind.vendor, device.kind.name, closed=state if is_online else "unreachable")
    for driver in instance.info.drivers:
        yield mark(DRIVERS, driver.vendor, driver.version, driver.cuda_version)
    for problem in instance.info.problems:
        yield mark(PROBLEMS, problem.code, closed=_SEVERITIES.get(problem.severity, _UNKNOWN))


def _untold_state(instance: Instance, device: Device) -> str:
    """For a Kubernetes node, and a shim that does not report use."""
    if device.kind.sharing == SHARING_VIRTUAL_MACHINES:
        return "cordoned"
    if not device.accelerator.allocatable:
        return "unhealthy"
    if not instance.HasField("kubernetes"):
        return _UNKNOWN
    if not device.free:
        return "busy"
    return "idle" if instance.kubernetes.schedulable else "cordoned"


def _label(text: str) -> str:
    return printable(text[:MAX_LABEL_LENGTH])
