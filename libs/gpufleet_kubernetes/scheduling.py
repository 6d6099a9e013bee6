"""Checks whether the Kubernetes scheduler would put a pod on a node."""

from collections.abc import Collection, Container

from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesNode
from gpufleet_kubernetes import conditions, fields, problems
from gpufleet_kubernetes.fields import Object

_SAID_BY_CONDITIONS = {f"node.kubernetes.io/{key}" for key in ("unschedulable", "not-ready", "unreachable")}


def note(
    node: Object, noted: KubernetesNode, own_keys: Collection[str], tolerated: Container[str]
) -> list[Problem]:
    """Fills in `noted`. Pods that ask for an accelerator tolerate the taints with `own_keys`."""
    name, spec = fields.name_of(node), fields.section(node, "spec")
    ready = next(
        (condition for condition in conditions.of(node) if condition["type"] == "Ready"), {"status": "True"}
    )
    noted.not_ready = ready["status"].lower() != "true"
    noted.cordoned = fields.text(spec.get("unschedulable")).lower() == "true"
    ignored = {*own_keys, *(_SAID_BY_CONDITIONS if noted.not_ready or noted.cordoned else ())}
    taints = {taint: key for taint, key in hard_taints(spec).items() if key not in ignored}
    noted.taints.extend(taint for taint in taints if taint not in tolerated)
    reasons = {}
    if noted.not_ready:
        reasons["not ready"] = problems.node_not_ready(name, ready["reason"])
    if noted.cordoned:
        reasons["cordoned"] = problems.node_cordoned(name)
    if noted.taints:
        reasons[f"tainted with {noted.taints[0]}"] = problems.node_tainted(name, noted.taints)
    noted.schedulable = not reasons
    if reasons:
        noted.unschedulable_reason = ", ".join(reasons)
    return list(reasons.values())


def hard_taints(parent: Object) -> dict[str, str]:
    """The key of each taint that keeps pods off a node or a device, by the taint as kubectl spells it."""
    found = {}
    for taint in map(fields.texts, fields.entries(parent, "taints")):
        if taint.get("effect") in ("NoSchedule", "NoExecute"):
            key, value = taint.get("key", ""), f"={taint['value']}" if "value" in taint else ""
            found[f"{key}{value}:{taint['effect']}"] = key
    return found
