"""Names a card that no driver describes, from the PCI id list that most distributions ship."""

import re

from gpufleet_accelerators.machine import Machine

_LISTS = ("usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids")


def product(machine: Machine, pci_id: str) -> str | None:
    """An entry is `Chip [Product]`, or the product alone. None if several products share the id."""
    vendor, _, device = pci_id.partition(":")
    text = next(filter(None, map(machine.read, _LISTS)), "")
    section = re.search(rf"\n{vendor}  .*(?:\n[\t#].*)*", text)
    entry = section and re.search(rf"\n\t{device}  (?:[^\[\n]*\[(.+)\]|(.+))", section[0])
    name = (entry[1] or entry[2]) if entry else ""
    return name if name and "/" not in name else None
