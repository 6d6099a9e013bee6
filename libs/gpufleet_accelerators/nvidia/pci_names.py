"""Names a card that no driver describes, from the PCI id list that most distributions ship."""

import re

from gpufleet_accelerators.machine import Machine

_LISTS = ("usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids")


def products(machine: Machine) -> dict[str, str]:
    """By `pci_id`. An id that several products share is left out."""
    text = next(filter(None, map(machine.read, _LISTS)), "")
    section = re.search(r"\n10de .*((?:\n[\t#].*)*)", text)
    entries = re.findall(r"\n\t([0-9a-f]{4})  [^\[\n]*\[([^/\]\n]+)\]", section[1] if section else "")
    return {f"10de:{device}": f"NVIDIA {name.replace('Mobile', 'Laptop GPU')}" for device, name in entries}
