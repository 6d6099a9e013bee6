"""Turns planned accelerators into what a pod asks for: a resource, a kind of node and tolerations."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpufleet.inventory.v1 import kubernetes_pb2 as api
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_kubernetes import dialects, fields, resources, scheduling, slices
from gpufleet_kubernetes.fields import Object
from gpufleet_rpc.errors import FailedPreconditionError

_MAX_AVOIDED = 200
_REQUIREMENT = re.compile(r"(!?)\s*([^\s!=<>(),]+)\s*(==?|!=|<|>|in\b|notin\b|)\s*\(?([^()]*)\)?")
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", "<": "Lt", ">": "Gt"}


@dataclass(frozen=True)
class Demand:
    """So many of one resource. Under Dynamic Resource Allocation, `resource` is the driver's device class."""

    resource: str
    count: int
    vendor: str

    @property
    def needs_claim(self) -> bool:
        return self.resource in slices.VENDORS


def demand_for(node: Instance, accelerator_ids: Sequence[str]) -> Demand | None:
    """Raises FailedPreconditionError, with one sentence, if a pod cannot ask for these."""
    if not accelerator_ids:
        return None
    wanted, listed = set(accelerator_ids), node.kubernetes.resources
    resource = next((resource for resource in listed if wanted.issubset(resource.accelerator_ids)), None)
    if resource is None:
        raise FailedPreconditionError("Its accelerators are not all under one Kubernetes resource.")
    name, behind = resource.name, set(resource.accelerator_ids)
    accelerators = [accelerator for accelerator in node.info.accelerators if accelerator.id in behind]
    if len({(gpu.name, gpu.nominal_memory_gb, gpu.profile) for gpu in accelerators}) != 1:
        raise FailedPreconditionError(f"It has several models under {name}, and a pod cannot choose one.")
    if resource.sharing == api.SHARING_VIRTUAL_MACHINES:
        raise FailedPreconditionError("Its accelerators are kept for virtual machines.")
    if resource.sharing in (api.SHARING_TIME_SLICING, api.SHARING_MPS) and len(wanted) > 1:
        raise FailedPreconditionError("Its cards are shared, and a pod's shares may all be of one card.")
    if name == resources.VOLCANO_SHARES:
        raise FailedPreconditionError("Only Volcano's scheduler hands out its cards.")
    # NVIDIA's class has only whole cards. The others have all that their driver publishes.
    has_parts = name != "gpu.nvidia.com" and any(other.name.startswith(f"{name}/") for other in listed)
    if not resources.vendor_of(name) and (name not in slices.VENDORS or has_parts):
        raise FailedPreconditionError("Under Dynamic Resource Allocation, a job can have only whole cards.")
    return Demand(name, len(wanted), accelerators[0].vendor)


def constraints(
    node: Object,
    demand: Demand | None,
    cluster: api.KubernetesCluster,
    *,
    is_pinned: bool,
    avoided: Collection[str],
) -> dict[str, Any]:
    """The fields that keep a pod on nodes like this one, other than those that are `avoided`."""
    labels = fields.texts(fields.section(node, "metadata", "labels"))
    alike = dialects.kind_labels(labels, demand.vendor) if demand and not demand.needs_claim else {}
    expressions = list(requirements(cluster.selector))
    expressions += [{"key": key, "operator": "DoesNotExist"} for key, value in alike.items() if not value]
    if is_pinned or (demand and not alike):
        names = [("In", fields.name_of(node))]
    else:
        names = [("NotIn", name) for name in sorted(avoided)[:_MAX_AVOIDED]]
    by_name = [{"key": "metadata.name", "operator": operator, "values": [name]} for operator, name in names]
    found: dict[str, Any] = {
        "nodeSelector": {key: value for key, value in alike.items() if value},
        "tolerations": list(
            map(_toleration, dict.fromkeys([*_own_taints(node, demand), *cluster.tolerations]))
        ),
    }
    if expressions or by_name:
        required = {"nodeSelectorTerms": [{"matchExpressions": expressions, "matchFields": by_name}]}
        found["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return found


def requirements(selector: str) -> Iterator[dict[str, Any]]:
    """A label selector, which the API server has accepted, as a node affinity's expressions."""
    for term in filter(str.strip, re.split(r",(?![^()]*\))", selector)):
        if not (match := _REQUIREMENT.fullmatch(term.strip())):
            raise FailedPreconditionError("The fleet's selector cannot be written as a node affinity.")
        is_absent, key, operator, values = match.groups()
        if operator:
            listed = [value.strip() for value in values.split(",")]
            yield {"key": key, "operator": _OPERATORS[operator], "values": listed}
        else:
            yield {"key": key, "operator": "DoesNotExist" if is_absent else "Exists"}


def _own_taints(node: Object, demand: Demand | None) -> Iterator[str]:
    yield from filter(resources.vendor_of, scheduling.hard_taints(fields.section(node, "spec")).values())
    if demand:
        yield from filter(resources.vendor_of, (resources.USUAL[demand.vendor], demand.resource))


def _toleration(text: str) -> dict[str, str]:
    rest, _, effect = text.partition(":")
    key, has_value, value = rest.partition("=")
    toleration = {
        "key": key,
        "operator": "Equal" if has_value else "Exists",
        "value": value,
        "effect": effect,
    }
    return {name: given for name, given in toleration.items() if given}
