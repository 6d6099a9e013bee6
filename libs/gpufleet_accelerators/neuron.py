"""Detects AWS Inferentia and Trainium.

The kernel shows the PCI devices and the numbered device nodes, and not which is which: the numbers
follow the chips' wiring. Where there are several, only neuron-ls can pair them.
"""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet_accelerators import checks, pci, values
from gpufleet_accelerators.card_list import Card, CardList, Driver
from gpufleet_accelerators.checks import Check
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.names.others import short_name
from gpufleet_accelerators.tools import MAX_ROWS, Listing, Tool
from gpufleet_accelerators.use import open_nodes
from gpufleet_accelerators.values import dig

_VENDOR = 0x1D0F
_NODES = "sys/devices/virtual/neuron_device"
_DRIVER = Driver(
    {"neuron-driver": "neuron", "neuron": "neuron"},
    install="Run `sudo apt install aws-neuronx-dkms && sudo modprobe neuron`, from AWS's Neuron repository.",
    access_fix="Run `sudo chmod a+rw /dev/neuron*`, or reinstall the driver for its udev rules.",
)
_NAMES = {
    **dict.fromkeys(range(0x7064, 0x7068), "Inferentia"),
    0x7264: "Inferentia2",
    0x7164: "Trainium",
    0x7364: "Trainium2",
    **dict.fromkeys((0x7564, 0x7565), "Trainium3"),
}
SIZES_GB = {"Inferentia": 8, "Inferentia2": 32, "Trainium": 32, "Trainium2": 96, "Trainium3": 144}


def probe(machine: Machine, findings: Findings) -> None:
    card_list = CardList(machine, findings, _DRIVER)
    numbers = list(values.numbered(machine.names(_NODES) or machine.names("dev", "neuron.*"), "neuron"))
    for device in pci.scan(machine, _VENDOR):
        # Amazon's disks and network cards have the same vendor.
        if device.device in _NAMES or device.driver in _DRIVER.modules:
            card_list.add(Accelerator(name=_NAMES.get(device.device)), device)
    for number in numbers if not card_list.cards and machine.exists(_NODES) else ():
        card_list.add(Accelerator(index=number), None)
    if len(card_list.cards) == len(numbers) == 1:
        card_list.cards[0].accelerator.index = numbers[0]
    elif any(not card.accelerator.HasField("index") for card in card_list.with_driver):
        card_list.ask_tool(_NEURON_LS)
    for card in card_list.cards:
        _complete(machine, card)
    card_list.finalize()
    checks.run(card_list, _ECC)
    open_nodes.watch(findings, {chip.id: chip.device_nodes for chip in findings.accelerators})


def parse(output: str) -> Listing | None:
    for devices in values.json_documents(output):
        entries = devices[:MAX_ROWS] if isinstance(devices, list) else []
        rows = [
            Accelerator(
                index=values.number(dig(entry, "neuron_device")),
                pci_address=address,
                memory_mib=values.mebibytes(dig(entry, "memory_size"), "B"),
            )
            for entry in entries
            if (address := pci.normal_address(values.text(dig(entry, "bdf")) or ""))
        ]
        if rows:
            return Listing(rows)
    return None


def _complete(machine: Machine, card: Card) -> None:
    accelerator = card.accelerator
    name = accelerator.name or None
    if accelerator.HasField("index"):
        card.folder = f"{_NODES}/neuron{accelerator.index}"
        accelerator.device_nodes.append(f"/dev/neuron{accelerator.index}")
        accelerator.MergeFrom(
            Accelerator(hardware_id=values.serial(machine.read(f"{card.folder}/info/serial_number")))
        )
        name = name or short_name(machine.read(f"{card.folder}/info/architecture/device_name") or "", "aws")
    size_gib = SIZES_GB.get(name or "")
    accelerator.MergeFrom(
        Accelerator(
            name=name,
            product=f"AWS {name}" if name else None,
            memory_mib=accelerator.memory_mib or (size_gib and size_gib << 10),
            nominal_memory_gb=size_gib,
        )
    )


def _judge_ecc(label: str, count: str) -> Problem | None:
    return checks.uncorrectable_errors(label, "Stop the instance and start it again.") if int(count) else None


_NEURON_LS = Tool(
    "neuron-ls",
    [("-j",)],
    parse,
    unknown="it is unknown which device node belongs to which chip",
    install="Run `sudo apt install aws-neuronx-tools`, from AWS's Neuron repository.",
)
_ECC = Check(
    "ecc", "(mem|sram)_ecc_uncorrected", _judge_ecc, ("stats/hardware",), is_required=lambda card: True
)
