"""Reads the faults that NVIDIA's driver has logged since it was loaded."""

import re
from dataclasses import dataclass

from gpufleet_accelerators import pci

FELL_OFF_THE_BUS = 79
LINES = re.compile(r"NVRM: (Xid|loading NVIDIA|The NVIDIA GPU )|fallen off the bus|SXid \(")

_TIME = re.compile(r"\[ *([0-9]{1,12}\.[0-9]+)\]")
_XID = re.compile(r"\b(S?)Xid \((?:PCI:)?([0-9a-fA-F:.]+)(?: [^)]{0,40})?\): ([0-9]{1,6})\b,? ?(.*)")
GPU = re.compile(r"NVRM: (The NVIDIA GPU|GPU at|GPU) (?:PCI:)?([0-9a-fA-F]+:[0-9a-fA-F:.]+[0-9a-fA-F])")


@dataclass(frozen=True)
class Xid:
    """One Xid or SXid message in the kernel log."""

    address: str
    number: int
    text: str = ""
    # Since boot.
    seconds: float | None = None
    from_switch: bool = False


def parse(lines: list[str]) -> list[Xid]:
    """Oldest first. A GPU that fell off the bus with no Xid counts as Xid 79."""
    xids: list[Xid] = []
    # The driver probes its cards before it announces itself, so these belong to the load that follows.
    at_probe: list[Xid] = []
    is_probing, address = False, None
    for line in lines:
        stamp = _TIME.match(line)
        seconds = float(stamp[1]) if stamp else None
        if "NVRM: loading NVIDIA" in line:
            xids, at_probe = at_probe, []
        elif match := _XID.search(line):
            if where := pci.normal_address(match[2]):
                xids.append(Xid(where, int(match[3]), match[4], seconds, from_switch=bool(match[1])))
        else:
            # One message may span lines, with the address in the first.
            if match := GPU.search(line):
                is_probing, address = match[1] == "The NVIDIA GPU", pci.normal_address(match[2])
            if address and "fallen off the bus" in line:
                xids.append(Xid(address, FELL_OFF_THE_BUS, seconds=seconds))
                at_probe += xids[-1:] if is_probing else []
    return xids
