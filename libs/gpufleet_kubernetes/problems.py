"""Builds the problems that are reported for a node.

No message holds a time, because a changed message is a changed node.
"""

from collections.abc import Mapping, Sequence

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING, Problem
from gpufleet_accelerators.limits import MAX_ACCELERATORS

# These say what is unknown, and nothing of the hardware.
NOT_ABOUT_HEALTH = frozenset(
    {
        "gpu_labels_missing",
        "gpu_count_mismatch",
        "gpu_resource_unread",
        "node_malformed",
        "pods_unreadable",
        "claims_unreadable",
    }
)
_LABELLERS = {
    "nvidia": "Install NVIDIA's GPU Feature Discovery, which is part of the GPU Operator.",
    "amd": "Run AMD's node labeller with `-product-name -vram -driver-version`.",
}


def node_not_ready(node: str, reason: str) -> Problem:
    return Problem(
        code="node_not_ready",
        severity=SEVERITY_ERROR,
        message=f"The node is not ready{f' ({reason})' if reason else ''}, so it is not offered.",
        cause="Its kubelet is down, cannot reach the API server, or reports a fault.",
        fix=f"Read its conditions with `kubectl describe node {node}`.",
    )


def node_cordoned(node: str) -> Problem:
    return Problem(
        code="node_cordoned",
        severity=SEVERITY_INFO,
        message="The node is cordoned, so it is not offered.",
        cause="Someone has cordoned or drained it.",
        fix=f"Run `kubectl uncordon {node}` when it may take work again.",
    )


def node_tainted(node: str, taints: Sequence[str]) -> Problem:
    return Problem(
        code="node_tainted",
        severity=SEVERITY_INFO,
        message=f"The node is tainted with {', '.join(taints)}, so it is not offered.",
        cause="It is kept for pods that tolerate the taint.",
        fix=f"To have it offered, add {taints[0]} to `tolerations` in its fleet's file, or use "
        f"`gpufleet offer --tolerate`. If it is not meant, run `kubectl taint node {node} {taints[0]}-`.",
    )


def node_malformed(node: str, faults: Sequence[str]) -> Problem:
    return Problem(
        code="node_malformed",
        severity=SEVERITY_WARNING,
        message=f"What is not a valid number was left out: {', '.join(faults)}.",
        cause="It was edited by hand, or its labeller writes a form that gpufleet does not know.",
        fix=f"Compare it with `kubectl get node {node} -o yaml`, and correct it.",
    )


def gpu_labels_missing(node: str, vendor: str, unknown: Sequence[str]) -> Problem:
    listed = " or ".join(filter(None, (", ".join(unknown[:-1]), unknown[-1])))
    return Problem(
        code="gpu_labels_missing",
        severity=SEVERITY_WARNING if "model" in unknown else SEVERITY_INFO,
        message=f"No label tells the {listed} of some or all of the node's {vendor} accelerators.",
        cause="The vendor's labeller does not run on the node, or does not describe them all.",
        fix=_LABELLERS.get(vendor, f"Run `kubectl label node {node} skypilot.co/accelerator=MODEL`."),
    )


def gpu_resource_missing(resource: str) -> Problem:
    return Problem(
        code="gpu_resource_missing",
        severity=SEVERITY_ERROR,
        message=f"Labels speak of accelerators, but the node has no allocatable {resource}.",
        cause="The vendor's device plugin is not running on the node, or its driver is not loaded. "
        "If a DRA driver hands them out, it has published no ResourceSlice that gpufleet can read.",
        fix="Find the plugin's pod with `kubectl get pods -A -o wide`, and read its log.",
    )


def gpu_resource_unread(resource: str) -> Problem:
    return Problem(
        code="gpu_resource_unread",
        severity=SEVERITY_WARNING,
        message=f"The GPUs are handed out as {resource}, which is not read, so they are not offered.",
        cause="It runs a device plugin that gpufleet does not know.",
        fix="See their use with that plugin's own tools.",
    )


def gpu_kept_for_vms() -> Problem:
    return Problem(
        code="gpu_kept_for_vms",
        severity=SEVERITY_INFO,
        message="Some or all of the node's GPUs are kept for virtual machines, and those are not offered.",
        cause="The node is set up for passthrough or vGPUs.",
        fix="To give them to pods, label the node `nvidia.com/gpu.workload.config=container`.",
    )


def gpu_count_mismatch(resource: str, capacity: int, cards: int) -> Problem:
    return Problem(
        code="gpu_count_mismatch",
        severity=SEVERITY_WARNING,
        message=f"The label gpu.count ({cards}) and the capacity of {resource} ({capacity}) disagree.",
        cause="Its cards are shared and the labels do not say so, or it has cards of several models.",
        fix="If they are shared, restart GPU Feature Discovery with the device plugin's configuration.",
    )


def gpu_fault_condition(node: str, condition: Mapping[str, str]) -> Problem:
    reason = f" ({condition['reason']})" if condition["reason"] else ""
    return Problem(
        code="gpu_fault_condition",
        severity=SEVERITY_ERROR,
        message=f"The node's condition {condition['type']} is {condition['status']}{reason}, "
        "so its accelerators are not offered.",
        cause="A health monitor on the node has found a fault, and has not cleared it yet.",
        fix=f"Read the monitor's message with `kubectl describe node {node}`.",
    )


def gpu_tainted(taints: Sequence[str]) -> Problem:
    return Problem(
        code="gpu_tainted",
        severity=SEVERITY_WARNING,
        message=f"The device is tainted with {', '.join(taints)}, so it is not offered.",
        cause="Its DRA driver has found a fault, or keeps the device out of use.",
        fix="Read the DRA driver's log, or run `gpufleet doctor` on the node.",
    )


def gpu_unhealthy(resource: str, *, is_named: bool) -> Problem:
    untold = "" if is_named else " It does not tell which are out."
    return Problem(
        code="gpu_unhealthy",
        severity=SEVERITY_ERROR,
        message=f"The node has more of {resource} than is allocatable.{untold}",
        cause="The device plugin found a fault, lost a card, or is not running.",
        fix="Read the device plugin's log, or run `gpufleet doctor` on the node.",
    )


def too_many_accelerators(count: int) -> Problem:
    return Problem(
        code="too_many_accelerators",
        severity=SEVERITY_WARNING,
        message=f"Of {count} devices, the first {MAX_ACCELERATORS} are listed.",
        cause="The node probably counts shares of its cards, and no label says so.",
        fix="Run the vendor's labeller on the node.",
    )


def pods_unreadable(reason: str) -> Problem:
    return Problem(
        code="pods_unreadable",
        severity=SEVERITY_WARNING,
        message=f"It is unknown which accelerators are in use. {reason}",
        cause="The fleet's credential may not list and watch pods in all namespaces.",
        fix="Give it the role in gpufleet's `deploy/kubernetes/rbac.yaml`.",
    )


def claims_unreadable(reason: str) -> Problem:
    problem = pods_unreadable(reason)
    cause = "The credential may not list the ResourceClaims of all namespaces, or the file lacks them."
    fix = f"{problem.fix} For a file, add `resourceclaims` to `kubectl get`."
    problem.MergeFrom(Problem(code="claims_unreadable", cause=cause, fix=fix))
    return problem
