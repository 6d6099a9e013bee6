"""Says why the driver could not start a card that is on the bus."""

import enum
import re

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators import pci
from gpufleet_accelerators.nvidia import fields, records, xid_log
from gpufleet_accelerators.nvidia.devices import Device


class Failure(enum.Enum):
    """A reason why the driver could not start a card. Each value is a pattern for its log message.

    The most specific comes first, and the last is also logged after most of the others.
    """

    NEEDS_OPEN_MODULE = r"requires use of the NVIDIA open kernel modules"
    NEEDS_PROPRIETARY_MODULE = r"not supported by open|does not include the required GPU"
    NEEDS_ANOTHER_DRIVER = r"in this system is not supported by the"
    BAR = r"BAR[0-9] is [0-9]+M @ "
    INIT = r"RmInitAdapter failed"


# The PCI core's log lines about a card's three memory regions. A second attempt may succeed.
_ASSIGNMENT = re.compile(
    r"\bpci (?P<card>[0-9a-f:.]+): BAR (?P<bar>[013])\b(?=.*\[mem).*(?P<outcome>failed to assign|assigned)"
)
# Old drivers give no address.
_MINOR = re.compile(r"rm_init_adapter failed for device bearing minor number ([0-9]{1,3})\b")
LINES = re.compile(
    rf"NVRM: .*({'|'.join(failure.value for failure in Failure)}|{_MINOR.pattern})|{_ASSIGNMENT.pattern}"
)
_BAR_ADDRESS = re.compile(r"\(PCI:([0-9a-fA-F:.]+)\)")
# Blackwell and all that is newer.
_FIRST_OPEN_ONLY_ID = "10de:2900"
_LOG = "`sudo dmesg | grep NVRM`"
# The code, what is wrong with the card, the cause and the fix.
_PROBLEMS = {
    Failure.NEEDS_OPEN_MODULE: (
        "open_module_required",
        "needs NVIDIA's open kernel module",
        "The proprietary module is loaded, and it cannot drive this card.",
        "Install the open module, and reboot. On Ubuntu: `sudo apt install nvidia-driver-BRANCH-open`.",
    ),
    Failure.NEEDS_PROPRIETARY_MODULE: (
        "driver_unfit",
        "needs NVIDIA's proprietary kernel module",
        "The open module cannot drive a card from before Turing.",
        "Install the proprietary module of branch 580 or older, and reboot.",
    ),
    Failure.NEEDS_ANOTHER_DRIVER: (
        "driver_unfit",
        "is not supported by the installed driver",
        "The card is newer than the driver, or is one that the driver has dropped.",
        "Install a driver that lists the card among its supported products, and reboot.",
    ),
    Failure.BAR: (
        "bar_unassigned",
        "has a PCI memory region (BAR) with no usable address, so the driver could not start it",
        "The firmware or the hypervisor has too little address space for it.",
        "Turn on Above 4G Decoding in the firmware, or boot with `pci=realloc`. Give a virtual machine UEFI "
        "and a larger 64-bit MMIO window.",
    ),
    Failure.INIT: (
        "gpu_init_failed",
        "is on the bus, and the driver could not initialise it (RmInitAdapter failed)",
        f"Its firmware did not start, it lacks power, or it is faulty. {_LOG} has the details.",
        "Power the host off and on. If it fails again, check its cables, and try another slot or driver.",
    ),
}


def parse(lines: list[str]) -> dict[str, Failure]:
    """The most specific failure of each card since the driver was last loaded, by address or minor number."""
    failures: dict[str, set[Failure]] = {}
    # The driver probes its cards before it announces itself, so these belong to the load that follows.
    at_probe: dict[str, set[Failure]] = {}
    address = None
    for line in lines:
        if minor := _MINOR.search(line):
            failures.setdefault(minor[1], set()).add(Failure.INIT)
        if "NVRM: loading NVIDIA" in line:
            failures, at_probe = at_probe, {}
        # One message may span lines, with the address in the first.
        if named := _BAR_ADDRESS.search(line) or xid_log.GPU.search(line):
            address = pci.normal_address(named.groups()[-1])
        for failure in Failure:
            if address and re.search(failure.value, line):
                failures.setdefault(address, set()).add(failure)
                if failure not in (Failure.INIT, Failure.NEEDS_OPEN_MODULE):
                    at_probe.setdefault(address, set()).add(failure)
    for card in _with_unassigned_bar(lines):
        failures.setdefault(card, set()).add(Failure.BAR)
    return {
        address: next(failure for failure in Failure if failure in seen) for address, seen in failures.items()
    }


def _with_unassigned_bar(lines: list[str]) -> set[str]:
    matches = filter(None, map(_ASSIGNMENT.search, lines))
    outcomes = {(pci.normal_address(match["card"]), match["bar"]): match["outcome"] for match in matches}
    return {card for (card, _), outcome in outcomes.items() if card and outcome != "assigned"}


def of_silent_card(device: Device, logged: dict[str, Failure], driver: GpuDriver | None) -> Failure | None:
    is_proprietary = driver is not None and driver.HasField("open_module") and not driver.open_module
    if is_proprietary and (records.pci_id(device.gpu) or "") >= _FIRST_OPEN_ONLY_ID:
        return Failure.NEEDS_OPEN_MODULE
    return logged.get(device.gpu.address or "") or logged.get(device.gpu.text(fields.MINOR) or "")


def problem(device: Device, failure: Failure) -> Problem:
    code, what, cause, fix = _PROBLEMS[failure]
    return Problem(
        code=code, severity=SEVERITY_ERROR, message=f"{device.label} {what}.", cause=cause, fix=fix
    )
