"""A Node object as an instance."""

import ipaddress
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet.inventory.v1 import kubernetes_pb2
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet_accelerators import health, limits, values
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.main_driver import main_driver
from gpufleet_kubernetes import dialects, fields, pools, problems, quantities, resources, usage
from gpufleet_kubernetes.dialects import Labels
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.pods import Claim
from gpufleet_kubernetes.pools import Amount, Hardware
from gpufleet_rpc.errors import quoted

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_NUMERIC_LABEL = re.compile(
    r"(nvidia\.com/|gpu\.nvidia\.com/|karpenter\..*-gpu-)(.+\.)?(count|memory|replicas)"
)
_SAID_BY_CONDITIONS = {f"node.kubernetes.io/{key}" for key in ("unschedulable", "not-ready", "unreachable")}
_MAX_LISTED = 16


def to_instance(node: Object, claims: Collection[Claim] | None = None, *, why_unknown: str = "") -> Instance:
    """Never fails. `claims` are those of the node's pods; without them, use is unknown."""
    name = fields.name_of(node)
    labels = fields.texts(fields.section(node, "metadata", "labels"))
    status = fields.section(node, "status")
    capacity = fields.texts(fields.section(status, "capacity"))
    allocatable = fields.texts(fields.section(status, "allocatable")) if "allocatable" in status else capacity
    amounts = _amounts(capacity, allocatable)
    found = dict(_hardware(amounts, labels))
    instance = Instance(status=INSTANCE_STATUS_ONLINE, info=_host(status, allocatable | capacity))
    for hardware in found.values():
        instance.kubernetes.resources.extend(hardware.resources)
    instance.kubernetes.resources.sort(key=lambda resource: resource.name)
    general = list(_note_scheduling(node, instance.kubernetes))
    if faults := _faults(labels, capacity, allocatable):
        general.append(problems.node_malformed(name, faults))
    if claims is not None:
        instance.usage.SetInParent()
        for resource in instance.kubernetes.resources:
            instance.usage.accelerators.extend(usage.assign(resource, claims, amounts))
    elif why_unknown and found:
        general.append(problems.pods_unreadable(why_unknown))
    _fill(instance, [_findings(name, vendor, each, labels) for vendor, each in found.items()], general)
    limits.cap_text(instance.info)
    instance.name = instance.kubernetes.name = name
    return instance


def essentials(node: Object) -> Object:
    """What `to_instance` reads. It stays equal from one heartbeat to the next."""

    def part(source: Object, *keys: str) -> dict[str, object]:
        return {key: source[key] for key in keys if key in source}

    status = fields.section(node, "status")
    ready = [each for each in fields.entries(status, "conditions") if each.get("type") == "Ready"]
    return {
        "metadata": part(fields.section(node, "metadata"), "name", "labels"),
        "spec": part(fields.section(node, "spec"), "unschedulable", "taints"),
        "status": part(status, "capacity", "allocatable", "addresses", "nodeInfo")
        | {"conditions": [part(each, "type", "status", "reason") for each in ready]},
    }


def _amounts(capacity: Mapping[str, str], allocatable: Mapping[str, str]) -> dict[str, Amount]:
    """A resource that a plugin no longer serves stays on the node as zero, and is left out."""
    amounts = {}
    for name in sorted(filter(resources.vendor_of, {*capacity, *allocatable}))[: limits.MAX_ACCELERATORS]:
        total, healthy = (quantities.count(each.get(name, "")) or 0 for each in (capacity, allocatable))
        if (total or healthy) and len(name) < limits.MAX_NAME // 2:
            amounts[name] = Amount(max(total, healthy), healthy)
    return amounts


def _hardware(amounts: Mapping[str, Amount], labels: Labels) -> Iterator[tuple[str, Hardware]]:
    by_vendor = {
        vendor: {name: amount for name, amount in amounts.items() if resources.vendor_of(name) == vendor}
        for vendor in resources.VENDORS
    }
    main = next((vendor for vendor, own in by_vendor.items() if own), None)
    for vendor, own in by_vendor.items():
        if hardware := pools.find(vendor, own, labels, is_main=vendor == main):
            yield vendor, hardware


def _host(status: Object, capacity: Mapping[str, str]) -> InstanceInfo:
    system = fields.texts(fields.section(status, "nodeInfo"))
    addresses = [fields.texts(each) for each in fields.entries(status, "addresses")]
    ips = dict.fromkeys(filter(_is_ip, (each.get("address", "") for each in addresses)))
    return InstanceInfo(
        hostname=next((each.get("address") for each in addresses if each.get("type") == "Hostname"), None),
        cpu_count=quantities.count(capacity.get("cpu", "")) or None,
        memory_mib=quantities.count(capacity.get("memory", ""), 2**20) or None,
        disk_mib=quantities.count(capacity.get("ephemeral-storage", ""), 2**20) or None,
        architecture=_ARCHITECTURES.get(system.get("architecture", ""), system.get("architecture")),
        addresses=list(ips)[:_MAX_LISTED],
        kernel=system.get("kernelVersion"),
        os=system.get("osImage"),
        boot_id=system.get("bootID"),
    )


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _note_scheduling(node: Object, noted: kubernetes_pb2.KubernetesNode) -> Iterable[Problem]:
    name, spec = fields.name_of(node), fields.section(node, "spec")
    conditions = map(fields.texts, fields.entries(fields.section(node, "status"), "conditions"))
    ready = next((each for each in conditions if each.get("type") == "Ready"), {"status": "True"})
    noted.not_ready = ready.get("status", "").lower() != "true"
    noted.cordoned = fields.text(spec.get("unschedulable")).lower() == "true"
    # Pods that ask for an accelerator are given a toleration of its taint.
    tolerated = {resource.name for resource in noted.resources}
    tolerated |= {resources.USUAL[vendor] for vendor in map(resources.vendor_of, tolerated) if vendor}
    if noted.not_ready or noted.cordoned:
        tolerated |= _SAID_BY_CONDITIONS
    taints = [
        f"{taint.get('key', '')}:{taint['effect']}"
        for taint in map(fields.texts, fields.entries(spec, "taints"))
        if taint.get("effect") in ("NoSchedule", "NoExecute") and taint.get("key") not in tolerated
    ][:_MAX_LISTED]
    reasons = {}
    if noted.not_ready:
        reasons["not ready"] = problems.node_not_ready(name, ready.get("reason", ""))
    if noted.cordoned:
        reasons["cordoned"] = problems.node_cordoned(name)
    if taints:
        reasons[f"tainted with {taints[0]}"] = problems.node_tainted(name, taints)
    noted.schedulable = not reasons
    if reasons:
        noted.unschedulable_reason = ", ".join(reasons)
    return reasons.values()


def _faults(labels: Labels, *amounts: Mapping[str, str]) -> list[str]:
    bad = {key: text for key, text in labels.items() if _NUMERIC_LABEL.fullmatch(key)}
    bad = {key: text for key, text in bad.items() if values.number(text) is None}
    for each in amounts:
        for name, text in each.items():
            is_read = name in ("cpu", "memory") or resources.vendor_of(name)
            if is_read and quantities.count(text, 2**20 if name == "memory" else 1) is None:
                bad[name] = text
    return [f"{key}={quoted(text)}" for key, text in sorted(bad.items())[:_MAX_LISTED]]


def _findings(node: str, vendor: str, hardware: Hardware, labels: Labels) -> Findings:
    findings = Findings(vendor, hardware.accelerators, dialects.driver(labels, vendor))
    by_id = {each.id: each for each in hardware.accelerators}
    for resource in hardware.resources:
        if not resource.capacity:
            findings.report(problems.gpu_resource_missing(resource.name))
            continue
        for each in (by_id[each] for each in resource.accelerator_ids if not by_id[each].allocatable):
            findings.report(problems.gpu_unhealthy(resource.name), each)
    is_unknown = {
        "model": any(not each.name for each in hardware.accelerators),
        "number": not hardware.is_counted,
        "memory": any(not each.nominal_memory_gb for each in hardware.accelerators),
        "driver version": vendor in ("nvidia", "amd") and not (findings.driver and findings.driver.version),
    }
    if hardware.accelerators and (unknown := [what for what, holds in is_unknown.items() if holds]):
        findings.report(problems.gpu_labels_missing(node, vendor, unknown))
    if hardware.count > len(hardware.accelerators):
        findings.report(problems.too_many_accelerators(hardware.count))
    return findings


def _fill(instance: Instance, vendors: list[Findings], general: list[Problem]) -> None:
    info = instance.info
    every = [*general, *(problem for findings in vendors for problem in findings.problems)]
    info.problems.extend(sorted(every, key=lambda problem: -problem.severity))
    for findings in vendors:
        info.accelerators.extend(findings.accelerators)
        info.drivers.extend([findings.driver] if findings.driver else [])
    if driver := main_driver(info):
        instance.gpu_driver.CopyFrom(driver)
    judged = vendors or [Findings("")]
    for findings in judged:
        own = [*general, *findings.problems]
        findings.problems = [problem for problem in own if problem.code not in problems.NOT_ABOUT_HEALTH]
    instance.health.CopyFrom(health.judge(judged))
