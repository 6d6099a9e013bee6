"""Detects Intel Gaudi by its PCI vendor, since a laptop's NPU owns /dev/accel too."""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators import checks, pci, values
from gpufleet_accelerators.card_list import CardList, Driver
from gpufleet_accelerators.checks import Check
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.intel import hl_smi
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.names.others import short_name
from gpufleet_accelerators.pci import PciDevice
from gpufleet_accelerators.use import open_nodes

_VENDOR = 0x1DA3
_DRIVER = Driver(
    {"habanalabs": "habanalabs"},
    install="Run `sudo apt install habanalabs-dkms && sudo modprobe habanalabs`, from Intel's repository.",
    access_fix="Run `sudo chmod a+rw /dev/accel/*`, or reinstall habanalabs-dkms for its udev rules.",
)
_NAMES = {0x1000: "Gaudi", 0x1010: "Gaudi", 0x1020: "Gaudi2", 0x1060: "Gaudi3", 0x1063: "Gaudi3"}
SIZES_GB = {"Gaudi": 32, "Gaudi2": 96, "Gaudi3": 128}
_MEMORY_MIB = {name: size * 1024 for name, size in SIZES_GB.items()}
# Where a driver's devices are when they are not beneath the PCI device, and what they are called.
_CLASSES = (
    ("sys/class/accel", "accel", "/device"),
    ("sys/devices/virtual/accel", "accel", "/device"),
    ("sys/class/habanalabs", "hl", ""),
)
_NODES = {"accel": ("/dev/accel/accel", "/dev/accel/accel_controlD"), "hl": ("/dev/hl", "/dev/hl_controlD")}

# The kind of device node, its number, and the folder with the driver's attributes.
_Entry = tuple[str, int, str]


def probe(machine: Machine, findings: Findings) -> None:
    card_list = CardList(machine, findings, _DRIVER)
    devices = pci.scan_with_class(machine, _VENDOR, "accel")
    entries = _class_entries(machine) if devices else {}
    for device in devices:
        if device.base_class == pci.ACCELERATOR_CLASS or device.device in _NAMES:
            _add(card_list, device, entries.get(device.address))
    card_list.ask_tool(hl_smi.TOOL)
    for card in card_list.cards:
        accelerator = card.accelerator
        model = machine.read(f"{card.folder}/device_type") if card.folder and not accelerator.name else None
        name = (
            accelerator.name or short_name(model or "", "intel") or short_name(accelerator.product, "intel")
        )
        accelerator.MergeFrom(
            Accelerator(name=name, memory_mib=accelerator.memory_mib or _MEMORY_MIB.get(name or ""))
        )
    card_list.finalize()
    checks.run(card_list, Check("device_status", "status", _judge_status, is_required=lambda card: True))
    # Work opens the first node, and monitors the control node.
    nodes = {card.accelerator.id: card.accelerator.device_nodes[:1] for card in card_list.cards}
    open_nodes.watch(findings, nodes)


def _class_entries(machine: Machine) -> dict[str | None, _Entry]:
    entries = {}
    for parent, kind, beneath in _CLASSES:
        for index, name in values.numbered(machine.names(parent), kind).items():
            folder = f"{parent}/{name}{beneath}"
            entries[pci.normal_address(machine.read(f"{folder}/pci_addr") or "")] = (kind, index, folder)
    return entries


def _add(card_list: CardList, device: PciDevice, entry: _Entry | None) -> None:
    machine = card_list.machine
    for index in values.numbered(machine.names(f"{device.path}/accel"), "accel"):
        entry = ("accel", index, device.path)
    gaudi = Accelerator(name=_NAMES.get(device.device))
    folder = device.path
    if entry:
        kind, gaudi.index, folder = entry
        verbs = values.numbered(machine.names(f"{device.path}/infiniband_verbs"), "uverbs").values()
        gaudi.device_nodes.extend(f"{node}{gaudi.index}" for node in _NODES[kind])
        gaudi.device_nodes.extend(f"/dev/infiniband/{name}" for name in verbs)
    gaudi.MergeFrom(Accelerator(module_id=values.number(machine.read(f"{folder}/module_id"))))
    card_list.add(gaudi, device, folder)


def _judge_status(label: str, status: str) -> Problem | None:
    status = status.lower()
    # The short reset that follows every job is no fault.
    if status in ("operational", "in reset after device release"):
        return None
    if status in ("in reset", "in device creation"):
        return Problem(
            code="gpu_resetting",
            severity=SEVERITY_ERROR,
            message=f"{label} is being reset or started.",
            cause="The driver has just been loaded, or is recovering from a fault.",
            fix="Wait a minute. If it lasts, look for the fault with `sudo dmesg | grep habanalabs`.",
        )
    if status in ("malfunction", "disabled", "needs reset"):
        return Problem(
            code="gpu_needs_reset",
            severity=SEVERITY_ERROR,
            message=f"{label} is out of service: its status is {status}.",
            cause="It had a fault that the driver could not recover from.",
            fix="Stop its work and run `sudo hl-smi -r -i ADDRESS` with its PCI address, or reboot.",
        )
    raise ValueError(status)
