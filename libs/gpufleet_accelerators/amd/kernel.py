"""Lists AMD GPUs from the PCI bus and KFD. No attribute that is read here wakes a sleeping card."""

import itertools
from collections import defaultdict

from gpufleet.common.v1.accelerator_pb2 import LINK_TYPE_XGMI, Accelerator
from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators import pci, problems, values
from gpufleet_accelerators.amd import kfd, models, partitions
from gpufleet_accelerators.card_list import Card, CardList
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.pci import PciDevice


def add_cards(card_list: CardList, nodes: list[kfd.Node]) -> dict[int, Card]:
    """Returns the card of each KFD node."""
    machine = card_list.machine
    on_bus = {
        device.address: device
        for device in pci.scan_with_class(machine, models.VENDOR, "drm")
        if _is_gpu(device)
    }
    addresses = {node.address for node in nodes}
    taken: dict[str, set[int]] = defaultdict(set)
    cards = {}
    for index, node in enumerate(nodes):
        address, function = partitions.place(node.address, on_bus, addresses)
        partition = node.partition or function
        if partition in taken[address]:
            # The first drivers that could split a card gave every partition the same location.
            partition = max(taken[address]) + 1
        taken[address].add(partition)
        gpu = _from_kfd(node, address, partition, index)
        if device := on_bus.get(address):
            _add_pci_facts(machine, gpu, device)
        else:
            gpu.MergeFrom(Accelerator(numa_node=node.cpu_node))
        cards[node.number] = card_list.add(gpu, device)
    for address, device in on_bus.items():
        if address not in taken:
            gpu = Accelerator()
            _add_pci_facts(machine, gpu, device)
            card_list.add(gpu, device)
    return cards


def _is_gpu(device: PciDevice) -> bool:
    if device.base_class is None:
        return device.driver in ("amdgpu", "radeon") or models.likely_name(device.device, "") is not None
    is_processor = device.base_class in (pci.DISPLAY_CLASS, pci.ACCELERATOR_CLASS)
    return is_processor and device.device not in models.BMC_DISPLAYS


def _from_kfd(node: kfd.Node, address: str, partition: int, index: int) -> Accelerator:
    return Accelerator(
        name=models.exact_name(node.device, None),
        memory_mib=node.memory_mib,
        index=index,
        pci_address=address,
        pci_id=f"{models.VENDOR:04x}:{node.device:04x}" if node.device else None,
        partition=partition,
        render_node=node.render_node,
        device_nodes=filter(None, [node.render_node]),
        hardware_id=node.serial,
        compute_capability=node.target,
        integrated=node.has_cpu_cores,
    )


def _add_pci_facts(machine: Machine, gpu: Accelerator, device: PciDevice) -> None:
    def read(attribute: str) -> str | None:
        return values.text(machine.read(f"{device.path}/{attribute}"))

    vram, gtt = (values.mebibytes(read(f"mem_info_{pool}_total"), "B") for pool in ("vram", "gtt"))
    # An integrated GPU computes in the host's memory. Its VRAM is only what the firmware set aside.
    uses_host_memory = bool(vram) and gpu.memory_mib == gtt != vram
    integrated = uses_host_memory or models.is_integrated(device.device, gpu.compute_capability)
    profile = read("current_compute_partition")
    profile = None if profile == "SPX" else profile
    whole_memory = max(vram or 0, gtt or 0) if integrated else vram
    facts = Accelerator(
        name=models.exact_name(device.device, values.number(read("revision"), 16)),
        product=read("product_name"),
        memory_mib=gpu.memory_mib or (None if profile or gpu.partition else whole_memory) or None,
        hardware_id=gpu.hardware_id or values.serial(read("unique_id")),
        profile=profile,
        integrated=integrated,
        virtual=machine.exists(f"{device.path}/physfn"),
    )
    gpu.MergeFrom(facts)
    if not gpu.render_node and not gpu.partition:
        set_render_node(gpu, pci.render_node(machine, device.address, device.path))


def set_render_node(gpu: Accelerator, node: str | None) -> None:
    if node:
        gpu.render_node = node
        gpu.device_nodes[:] = [node]


def report_absence_from_kfd(
    card_list: CardList, topology: kfd.Topology, cards_by_node: dict[int, Card]
) -> None:
    in_kfd = {card.accelerator.pci_address for card in cards_by_node.values()}
    for card in card_list.with_driver if topology.is_present else []:
        if card.device and card.device.address not in in_kfd:
            card_list.report(_hidden(card) if topology.has_hidden_nodes else _cannot_compute(card), card)


def _hidden(card: Card) -> Problem:
    return problems.permission_denied(
        f"{card.label} is hidden from this process.",
        "Allow its render node: `--device /dev/dri` for a container, `DeviceAllow=char-drm` for a service.",
    )


def _cannot_compute(card: Card) -> Problem:
    return Problem(
        code="compute_unavailable",
        severity=SEVERITY_ERROR,
        message=f"{card.label} is bound to amdgpu, which does not offer it for compute.",
        cause="The card is too old or too new for this driver, or its slot lacks PCIe atomics.",
        fix="See why with `sudo dmesg | grep -i kfd`. Upgrade the driver, or use a slot wired to the CPU.",
    )


def connect(findings: Findings, nodes: list[kfd.Node], cards: dict[int, Card]) -> None:
    for one, other in itertools.combinations(nodes, 2):
        if (one.hive and one.hive == other.hive) or other.number in one.xgmi_peers:
            findings.connect(
                cards[one.number].accelerator.id, cards[other.number].accelerator.id, LINK_TYPE_XGMI
            )
