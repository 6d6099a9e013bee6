"""Checks whether a host's shim is available and has the capability that a call needs."""

from gpufleet.common.v1.user_pb2 import Requester
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_rpc.errors import FailedPreconditionError

ADOPT = "adopt"
ALLOCATE = "allocate"
CONTAINERS = "containers"
CORDON = "cordon"
IMAGE_REQUIREMENTS = "image_requirements"
PLANNED_ACCELERATORS = "planned_accelerators"
USERS = "users"


def require(host: Instance, capability: str, user_name: str = "") -> None:
    if refusal := why_not(host, capability):
        raise FailedPreconditionError(refusal)
    if user_name and USERS not in host.info.capabilities:
        raise FailedPreconditionError(
            f"The shim on {host.name} is too old to take a user's work. An admin must upgrade gpufleet there."
        )


def requester_for(host: Instance, requester: Requester) -> Requester | None:
    """An older shim is not told of an admin. It is told of a user, and so refuses the request."""
    return requester if USERS in host.info.capabilities or requester.HasField("user") else None


def why_not(host: Instance, capability: str) -> str:
    """Why the shim cannot be asked. Empty if it can."""
    name = host.name
    if host.simulated and capability in (CONTAINERS, IMAGE_REQUIREMENTS):
        return f"{name} is simulated, and runs no containers."
    if host.HasField("kubernetes"):
        remedy = "`kubectl cordon`" if capability == CORDON else "a pod"
        return f"{name} is a Kubernetes node, and its accelerators are left to Kubernetes. Use {remedy}."
    if host.observe_only and capability in (ALLOCATE, CONTAINERS):
        return f"{name} is only observed, and its accelerators are handed out elsewhere."
    if host.status != INSTANCE_STATUS_ONLINE:
        return f"{name} is not online. {host.status_message}".strip()
    if capability not in host.info.capabilities:
        return f"The shim on {name} is too old for this. Upgrade gpufleet there, as `gpufleet apply` does."
    if not (host.certificate.name or host.address.startswith("unix:")):
        return (
            f"{name} is reached over plain TCP, which only reads. Have it join: see `gpufleet join --help`."
        )
    return ""


def if_gone_for_good(host: Instance) -> str:
    """The way out when a host that has someone's work does not answer."""
    return f"If it is gone for good, run `gpufleet host rm --force {host.name}`."
