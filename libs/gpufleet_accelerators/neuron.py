"""AWS Inferentia and Trainium.

The kernel shows the PCI devices and the numbered device nodes, and not which is which: the numbers
follow the chips' wiring. Where there are several, only neuron-ls can pair them.
"""

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet_accelerators import checks, pci, values
from gpufleet_accelerators.checks import Check
from gpufleet_accelerators.findings import Findings
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.names.others import short_name
from gpufleet_accelerators.roster import Card, Driver, Roster
from gpufleet_accelerators.tools import MAX_ROWS, Listing, Tool
from gpufleet_accelerators.use import open_nodes
from gpufleet_accelerators.values import dig

_VENDOR = 0x1D0F
_NODES = "sys/devices/virtual/neuron_device"
_DRIVER = Driver(
    {"neuron-driver": "neuron", "neuron": "neuron"},
    install="Run `sudo apt install aws-neuronx-dkms && sudo modprobe neuron`, from AWS's Neuron repository.",
    admit="Run `sudo chmod a+rw /dev/neuron*`, or reinstall the driver for its udev rules.",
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
    roster = Roster(machine, findings, _DRIVER)
    numbers = list(values.numbered(machine.names(_NODES) or machine.names("dev", "neuron.*"), "neuron"))
    for device in pci.scan(machine, _VENDOR):
        # Amazon's disks and network cards have the same vendor.
        if device.device in _NAMES or device.driver in _DRIVER.modules:
            roster.add(Accelerator(name=_NAMES.get(device.device)), device)
    for number in numbers if not roster.cards and machine.exists(_NODES) else ():
        roster.add(Accelerator(index=number), None)
    if len(roster.cards) == len(numbers) == 1:
        roster.cards[0].accelerator.index = numbers[0]
    elif any(not card.accelerator.HasField("index") for card in roster.driven):
        roster.consult(_NEURON_LS)
    for card in roster.cards:
        _complete(machine, card)
    roster.settle()
    checks.run(roster, _ECC)
    open_nodes.watch(findings, {each.id: each.device_nodes for each in findings.accelerators})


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
    each = card.accelerator
    name = each.name or None
    if each.HasField("index"):
        card.folder = f"{_NODES}/neuron{each.index}"
        each.device_nodes.append(f"/dev/neuron{each.index}")
        each.MergeFrom(
            Accelerator(hardware_id=values.serial(machine.read(f"{card.folder}/info/serial_number")))
        )
        name = name or short_name(machine.read(f"{card.folder}/info/architecture/device_name") or "", "aws")
    size_gib = SIZES_GB.get(name or "")
    each.MergeFrom(
        Accelerator(
            name=name,
            product=f"AWS {name}" if name else None,
            memory_mib=each.memory_mib or (size_gib and size_gib << 10),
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
_ECC = Check("ecc", "(mem|sram)_ecc_uncorrected", _judge_ecc, ("stats/hardware",), is_due=lambda card: True)
