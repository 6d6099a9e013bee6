"""Computes a pod's resource requests as the Kubernetes scheduler does."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from gpufleet_kubernetes import fields, hami, quantities, resources
from gpufleet_kubernetes.fields import Object

FINISHED_PHASES = ("Succeeded", "Failed")


@dataclass(frozen=True, slots=True)
class Claim:
    """The resources that one pod holds on its node."""

    pod: str
    node: str
    requests: Mapping[str, int]
    shares: tuple[hami.Share, ...] = ()


def claim_of(pod: Object) -> Claim | None:
    """None if it holds no accelerator. A pod holds its own from when it is bound until it has finished."""
    spec = fields.section(pod, "spec")
    node = fields.text(spec.get("nodeName"))
    if not node or fields.section(pod, "status").get("phase") in FINISHED_PHASES:
        return None
    requests = _peak(spec) + _accelerators(fields.section(spec, "overhead"))
    # What the scheduler has turned into a ResourceClaim is counted there.
    converted = fields.section(pod, "status", "extendedResourceClaimStatus")
    for mapping in fields.entries(converted, "requestMappings"):
        del requests[fields.text(mapping.get("resourceName"))]
    if not requests:
        return None
    shares = hami.shares(fields.section(pod, "metadata", "annotations"))
    return Claim(fields.name_of(pod), node, dict(requests), shares)


def _peak(spec: Object) -> Counter[str]:
    """Init containers run one by one, each beside the sidecars that started before it."""
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in fields.entries(spec, "initContainers"):
        if container.get("restartPolicy") == "Always":
            sidecars += _requests(container)
        else:
            peak |= sidecars + _requests(container)
    return peak | sum(map(_requests, fields.entries(spec, "containers")), sidecars)


def _requests(container: Object) -> Counter[str]:
    limits, requests = (fields.section(container, "resources", key) for key in ("limits", "requests"))
    return _accelerators({**limits, **requests})


def _accelerators(amounts: Object) -> Counter[str]:
    return Counter(
        {
            name: quantities.count(amount) or 0
            for name, amount in fields.texts(amounts).items()
            if resources.vendor_of(name)
        }
    )
