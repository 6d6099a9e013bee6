"""Finds what is wrong or unknown about one vendor's accelerators on a node."""

from collections.abc import Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet_accelerators.findings import Findings
from gpufleet_kubernetes import problems
from gpufleet_kubernetes.hardware import Hardware
from gpufleet_kubernetes.pools import Pool


def findings(
    node: str, vendor: str, hardware: Hardware, driver: GpuDriver | None, unread: Sequence[str]
) -> Findings:
    """`unread` has the node's resources that look like GPUs and that gpufleet does not read."""
    found = Findings(vendor, hardware.accelerators, driver)
    for pool in hardware.pools:
        if pool.is_for_vms:
            found.report(problems.gpu_kept_for_vms())
        if pool.resource.capacity:
            _check_devices(found, pool)
        elif not pool.is_for_vms:
            missing = problems.gpu_resource_missing(pool.resource.name)
            found.report(problems.gpu_resource_unread(unread[0]) if unread else missing)
    is_unknown = {
        "model": any(not accelerator.name for accelerator in hardware.accelerators),
        "number": not all(pool.is_counted for pool in hardware.pools),
        "memory": any(not accelerator.nominal_memory_gb for accelerator in hardware.accelerators),
        "driver version": vendor in ("nvidia", "amd") and not (driver and driver.version),
    }
    unknown = [what for what, holds in is_unknown.items() if holds]
    # No labeller can see the cards of virtual machines.
    if unknown and hardware.accelerators and not all(pool.is_for_vms for pool in hardware.pools):
        found.report(problems.gpu_labels_missing(node, vendor, unknown))
    if hardware.count > len(hardware.accelerators):
        found.report(problems.too_many_accelerators(hardware.count))
    return found


def _check_devices(found: Findings, pool: Pool) -> None:
    resource = pool.resource
    if pool.disputed_count:
        found.report(problems.gpu_count_mismatch(resource.name, resource.capacity, pool.disputed_count))
    for device in pool.devices:
        if device.taints:
            found.report(problems.gpu_tainted(device.taints), Accelerator(id=device.id))
        if not device.is_healthy:
            problem = problems.gpu_unhealthy(resource.name, is_named=device in pool.named)
            found.report(problem, Accelerator(id=device.id))
