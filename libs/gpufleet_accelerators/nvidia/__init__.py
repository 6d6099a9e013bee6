"""Detects NVIDIA GPUs.

The kernel says which cards there are, and NVML or else nvidia-smi adds the details.
"""

import functools
import re

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet_accelerators import pci_names
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import (
    checks,
    diagnosis,
    fabric,
    failures,
    faults,
    fields,
    kernel,
    links,
    query,
    records,
    slowdowns,
    start_failures,
    tegra,
    use,
    xid_log,
    xids,
)
from gpufleet_accelerators.nvidia.devices import Device, State, merge_sources
from gpufleet_accelerators.nvidia.failures import Condition
from gpufleet_accelerators.nvidia.gpu import Answer, Gpu
from gpufleet_accelerators.nvidia.kernel import Kernel
from gpufleet_accelerators.nvidia.start_failures import Failure
from gpufleet_accelerators.nvidia.xid_log import FELL_OFF_THE_BUS, Xid

_LOG_LINES = re.compile(f"{xid_log.LINES.pattern}|{start_failures.LINES.pattern}")


def probe(machine: Machine, findings: Findings) -> None:
    kernel_facts = kernel.read(machine)
    # The tools load the module, which must not race with a card that is being handed to a guest.
    has_other_driver = bool(kernel_facts.cards) and all(
        card.driver and not card.has_nvidia_driver for card in kernel_facts.cards
    )
    answer = None if has_other_driver else query.ask(machine)
    devices = merge_sources(machine, kernel_facts.cards, answer, lists_all=_lists_every_gpu(answer))
    if jetson := tegra.gpu(machine):
        _add_jetson(machine, devices, jetson)
    has_xids = (kernel_facts.driver or any(device.is_running for device in devices)) and not machine.is_wsl
    # A module that can start none of its cards does not stay loaded, and only the log says why.
    log = machine.kernel_log(_LOG_LINES) if has_xids or (kernel_facts.cards and not has_other_driver) else []
    logged = None if log is None else xid_log.parse(log)
    _add_fallen(devices, logged or [])
    failed = _mark_failed(devices, start_failures.parse(log or []), logged or [], kernel_facts)

    _add_accelerators(machine, findings, devices)
    findings.lists_all = bool(kernel_facts.cards) or _lists_every_gpu(answer)
    findings.driver = _driver(machine, kernel_facts, answer)
    if answer:
        _connect(findings, devices, answer)
        findings.use_readers.append(lambda now: use.read(now, answer, devices, findings.accelerators))
    if problem := diagnosis.of_answer(machine, kernel_facts, answer, devices):
        findings.report(problem)
    checks.run(findings, devices)
    slowdowns.check(findings, devices)
    links.check(machine, findings, devices)
    fabric.check(machine, findings, devices, has_nvswitch=kernel_facts.has_nvswitch)
    if has_xids and devices:
        xids.check(machine, findings, devices, logged)
    for device, failure in failed:
        findings.report(start_failures.problem(device, failure), device.record)
    _report_states(findings, devices)


def _lists_every_gpu(answer: Answer | None) -> bool:
    return answer is not None and (
        answer.is_complete or failures.condition(answer.output) is Condition.NO_DEVICES
    )


def _add_jetson(machine: Machine, devices: list[Device], jetson: Gpu) -> None:
    if not any(records.has_unified_memory(machine, device.gpu) for device in devices):
        devices.insert(0, Device(jetson, State.NOT_QUERIED))


def _add_fallen(devices: list[Device], logged: list[Xid]) -> None:
    """A card that fell off the bus may be in the log alone, or look as if it only lacked a driver."""
    places = {device.gpu.address: device for device in devices}
    for address in sorted({xid.address for xid in logged if xid.number == FELL_OFF_THE_BUS}):
        device = places.get(address)
        if device is None and None not in places:
            devices.append(Device(Gpu({fields.ADDRESS: address}), State.LOST))
        elif device and device.state in (State.DRIVERLESS, State.HIDDEN) and not device.bound_driver:
            device.state = State.LOST


def _mark_failed(
    devices: list[Device], logged: dict[str, Failure], xids: list[Xid], kernel_facts: Kernel
) -> list[tuple[Device, Failure]]:
    # The driver cannot start a card that has fallen off the bus either, and that is not the cause.
    fallen = {xid.address for xid in xids if xid.number == FELL_OFF_THE_BUS}
    failed = [
        (device, failure)
        for device in devices
        if device.state is not State.RESPONDING and device.bound_driver in (None, "nvidia")
        if device.gpu.address not in fallen
        if (failure := start_failures.of_silent_card(device, logged, kernel_facts.driver))
    ]
    for device, _ in failed:
        device.state = State.FAILED
    return failed


def _add_accelerators(machine: Machine, findings: Findings, devices: list[Device]) -> None:
    wsl = machine.is_wsl
    listed_product = functools.cache(functools.partial(pci_names.product, machine))
    taken: set[str | None] = {None}
    for position, device in enumerate(devices):
        gpu = device.gpu
        pci_id = None if gpu.text(fields.PRODUCT) else records.pci_id(gpu)
        if pci_id and (product := listed_product(pci_id)):
            gpu.raw[fields.PRODUCT] = f"NVIDIA {product.replace('Mobile', 'Laptop GPU')}"
        identifier = next(
            (candidate for candidate in (gpu.uuid, gpu.address) if candidate not in taken), None
        )
        taken.add(identifier)
        device.record = records.of_gpu(machine, gpu, identifier or f"nvidia-{position}", wsl=wsl)
        device.record.allocatable &= device.state is not State.HIDDEN
        findings.accelerators += [
            device.record,
            *(records.of_slice(part, device.record) for part in gpu.slices or ()),
        ]
    records.mark_displays([device.record for device in devices])


def _driver(machine: Machine, kernel_facts: Kernel, answer: Answer | None) -> GpuDriver | None:
    reported = (
        GpuDriver(version=answer.driver_version, cuda_version=answer.cuda_version) if answer else GpuDriver()
    )
    driver = kernel_facts.driver or GpuDriver(vendor="nvidia", version=tegra.release(machine))
    driver.MergeFrom(reported)
    return driver if driver.version or driver.cuda_version else None


def _connect(findings: Findings, devices: list[Device], answer: Answer) -> None:
    ids = {device.record.index: device.record.id for device in devices if device.record.HasField("index")}
    for (one, other), link in answer.links.items():
        if one in ids and other in ids and (connection := records.connection(link)):
            findings.connect(ids[one], ids[other], *connection)


def _report_states(findings: Findings, devices: list[Device]) -> None:
    reported = {(problem.code, problem.accelerator_id) for problem in findings.problems}
    for device in devices:
        if (problem := faults.of_state(device)) and (problem.code, device.record.id) not in reported:
            findings.report(problem, device.record)
