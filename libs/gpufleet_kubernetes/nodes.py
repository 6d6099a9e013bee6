"""Converts a Kubernetes Node to an instance."""

import ipaddress
import re
from collections.abc import Collection, Container, Iterator, Mapping

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesNode
from gpufleet_accelerators import health, limits, values
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.main_driver import main_driver
from gpufleet_kubernetes import (
    checks,
    conditions,
    dialects,
    fields,
    hami,
    hardware,
    problems,
    quantities,
    resources,
    scheduling,
    slices,
    usage,
)
from gpufleet_kubernetes.dialects import Labels
from gpufleet_kubernetes.dra import Published
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.hardware import Hardware
from gpufleet_kubernetes.pods import Claim
from gpufleet_kubernetes.pools import Amount, Pool, Source
from gpufleet_rpc.errors import quoted

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_NUMERIC_LABEL = re.compile(
    r"(nvidia\.com/|gpu\.nvidia\.com/|karpenter\..*-gpu-)(.+\.)?(count|memory|replicas)"
)
_MAX_LISTED = 16


def to_instance(
    node: Object,
    claims: Collection[Claim] | None = None,
    *,
    why_unknown: str = "",
    published: Published | None = None,
    tolerated: Container[str] = (),
) -> Instance:
    """Never fails. `claims` are those of the node's pods; without them, use is unknown."""
    name, published = fields.name_of(node), published or Published()
    labels = fields.texts(fields.section(node, "metadata", "labels"))
    status = fields.section(node, "status")
    capacity = fields.texts(fields.section(status, "capacity"))
    allocatable = fields.texts(fields.section(status, "allocatable")) if "allocatable" in status else capacity
    amounts = _amounts(capacity, allocatable)
    found = dict(_hardware(amounts, labels, fields.section(node, "metadata", "annotations"), published))
    pools = sorted(
        (pool for found_hardware in found.values() for pool in found_hardware.pools),
        key=lambda pool: pool.resource.name,
    )
    instance = Instance(status=INSTANCE_STATUS_ONLINE, info=_host(status, allocatable | capacity))
    own_taints = {*amounts, *(resources.USUAL[vendor] for vendor in found)}
    general = scheduling.note(node, instance.kubernetes, own_taints, tolerated)
    general += _note_faults(node, instance.kubernetes, found.values())
    if malformed := _malformed(labels, capacity, allocatable):
        general.append(problems.node_malformed(name, malformed))
    _note_use(instance, pools, claims, amounts, published)
    if claims is None and why_unknown and found:
        general.append(problems.pods_unreadable(why_unknown))
    if published.why_unknown:
        general.append(problems.claims_unreadable(published.why_unknown))
    instance.kubernetes.resources.extend(pool.resource for pool in pools)
    unread = [
        resource_name
        for resource_name in sorted(allocatable)
        if resources.is_unread(resource_name) and quantities.count(allocatable[resource_name])
    ]
    vendors = [
        checks.findings(name, vendor, found_hardware, _driver(vendor, labels, published), unread)
        for vendor, found_hardware in found.items()
    ]
    _fill(instance, vendors, general)
    limits.cap_text(instance.info)
    instance.name = instance.kubernetes.name = name
    return instance


def essentials(node: Object) -> Object:
    """What `to_instance` reads. It stays equal from one heartbeat to the next."""

    def part(source: Object, *keys: str) -> dict[str, object]:
        return {key: source[key] for key in keys if key in source}

    metadata, status = fields.section(node, "metadata"), fields.section(node, "status")
    telling = [
        condition
        for condition in conditions.of(node)
        if condition["type"] == "Ready" or conditions.is_fault(condition)
    ]
    return {
        "metadata": part(metadata, "name", "labels")
        | {"annotations": part(fields.section(metadata, "annotations"), *hami.NODE_ANNOTATIONS)},
        "spec": part(fields.section(node, "spec"), "unschedulable", "taints"),
        "status": part(status, "capacity", "allocatable", "addresses", "nodeInfo") | {"conditions": telling},
    }


def _amounts(capacity: Mapping[str, str], allocatable: Mapping[str, str]) -> dict[str, Amount]:
    """A resource that a plugin no longer serves stays on the node as zero, and is left out."""
    amounts = {}
    for name in sorted(filter(resources.vendor_of, {*capacity, *allocatable}))[: limits.MAX_ACCELERATORS]:
        total, healthy = (quantities.count(listed.get(name, "")) or 0 for listed in (capacity, allocatable))
        if (total or healthy) and len(name) < limits.MAX_NAME // 2:
            amounts[name] = Amount(max(total, healthy), healthy)
    return amounts


def _hardware(
    amounts: Mapping[str, Amount], labels: Labels, annotations: Object, published: Published
) -> Iterator[tuple[str, Hardware]]:
    by_vendor = {
        vendor: {name: amount for name, amount in amounts.items() if resources.vendor_of(name) == vendor}
        for vendor in resources.VENDORS
    }
    with_slices = {slices.VENDORS[driver] for driver in published.devices}
    main = next((vendor for vendor, own in by_vendor.items() if own or vendor in with_slices), None)
    for vendor, own in by_vendor.items():
        if found := hardware.find(vendor, own, labels, annotations, published, is_main=vendor == main):
            yield vendor, found


def _host(status: Object, capacity: Mapping[str, str]) -> InstanceInfo:
    system = fields.texts(fields.section(status, "nodeInfo"))
    addresses = [fields.texts(entry) for entry in fields.entries(status, "addresses")]
    ips = dict.fromkeys(filter(_is_ip, (address.get("address", "") for address in addresses)))
    return InstanceInfo(
        hostname=next(
            (address.get("address") for address in addresses if address.get("type") == "Hostname"), None
        ),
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


def _note_faults(node: Object, noted: KubernetesNode, found: Collection[Hardware]) -> list[Problem]:
    """A condition does not tell which accelerator is at fault, so all are out."""
    # On a node that never had an accelerator, a condition such as `GPUReady` is rightly False.
    faults = [
        condition
        for condition in conditions.of(node)
        if conditions.is_fault(condition) and (found or condition["status"] == "True")
    ][:_MAX_LISTED]
    noted.fault_conditions.extend(f"{fault['type']}={fault['status']}" for fault in faults)
    for accelerator in (gpu for own in found for gpu in own.accelerators):
        accelerator.allocatable &= not faults
    return [problems.gpu_fault_condition(fields.name_of(node), fault) for fault in faults]


def _note_use(
    instance: Instance,
    pools: list[Pool],
    claims: Collection[Claim] | None,
    amounts: Mapping[str, Amount],
    published: Published,
) -> None:
    if claims is not None:
        instance.usage.SetInParent()
    for pool in pools:
        is_known = claims is not None and (published.is_use_known or pool.source is not Source.DRA)
        if uses := usage.assign(pool, claims or (), amounts, is_known=is_known):
            instance.usage.accelerators.extend(uses)


def _driver(vendor: str, labels: Labels, published: Published) -> GpuDriver | None:
    return dialects.driver(labels, vendor) or (published.gpu_driver if vendor == "nvidia" else None)


def _malformed(labels: Labels, *amounts: Mapping[str, str]) -> list[str]:
    bad = {key: text for key, text in labels.items() if _NUMERIC_LABEL.fullmatch(key)}
    bad = {key: text for key, text in bad.items() if values.number(text) is None}
    for listed in amounts:
        for name, text in listed.items():
            is_read = name in ("cpu", "memory") or resources.vendor_of(name)
            if is_read and quantities.count(text, 2**20 if name == "memory" else 1) is None:
                bad[name] = text
    return [f"{key}={quoted(text)}" for key, text in sorted(bad.items())[:_MAX_LISTED]]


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
