"""Reads the CSV of hl-smi, the tool of Gaudi's driver."""

import re

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators import pci, values
from gpufleet_accelerators.tools import MAX_ROWS, Listing, Tool

# What each column's cells look like. A warning can hold commas too, and matches none of these.
_SHAPES = {
    "bus_id": r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-7]",
    "name": r"HL-[0-9]+\w*",
    "uuid": r"\w+(?:-\w+){3,}",
    "driver_version": r"[0-9]+\.[0-9]+\.[0-9]+\S*",
    "memory.total": r"[0-9]+ MiB",
    "index": r"[0-9]{1,3}",
    "module_id": r"[0-9]{1,3}",
}


def parse(output: str) -> Listing | None:
    lines = [line for line in output.splitlines() if "," in line][: 4 * MAX_ROWS]
    table = [[cell.strip() for cell in line.split(",", 100)] for line in lines]
    columns = next(filter(None, map(_header, table)), None) or next(
        filter(None, map(_guess_columns, table)), []
    )
    rows = [(row, len(cells)) for cells in table if _is_device(row := _row(columns, cells))][:MAX_ROWS]
    whole = [row for row, length in rows if length >= len(columns)]
    if not whole:
        return None
    versions = (values.text(row.get("driver_version")) for row in whole)
    return Listing(list(map(_accelerator, whole)), next(filter(None, versions), None), len(whole) < len(rows))


def _header(cells: list[str]) -> list[str]:
    names = [cell.partition(" ")[0] for cell in cells]
    return names if len(_SHAPES.keys() & names) >= 2 else []


def _guess_columns(cells: list[str]) -> list[str]:
    """Without a header, each column is the first one whose shape its cell has."""
    columns: list[str] = []
    for cell in cells:
        fitting = (
            name for name, shape in _SHAPES.items() if name not in columns and re.fullmatch(shape, cell)
        )
        columns.append(next(fitting, ""))
    return columns if "name" in columns else []


def _row(columns: list[str], cells: list[str]) -> dict[str, str]:
    if "name" in columns and len(cells) > len(columns):
        # The tool does not quote a comma in a name.
        start = columns.index("name")
        end = start + 1 + len(cells) - len(columns)
        cells = [*cells[:start], ", ".join(cells[start:end]), *cells[end:]]
    return dict(zip(columns, cells, strict=False))


def _is_device(row: dict[str, str]) -> bool:
    return any(re.fullmatch(_SHAPES[name], row.get(name, "")) for name in ("index", "bus_id", "name"))


def _accelerator(row: dict[str, str]) -> Accelerator:
    return Accelerator(
        product=values.text(row.get("name")),
        memory_mib=values.mebibytes(row.get("memory.total")),
        index=values.number(row.get("index")),
        module_id=values.number(row.get("module_id")),
        pci_address=pci.normal_address(row.get("bus_id", "")),
        hardware_id=values.text(row.get("uuid")),
    )


TOOL = Tool(
    "hl-smi",
    [
        ("-Q", "index,module_id,name,bus_id,uuid,memory.total,driver_version", "-f", "csv"),
        ("-Q", "index,name,bus_id,uuid,memory.total,driver_version", "-f", "csv"),
    ],
    parse,
    unknown="the modules' serial numbers are unknown",
    install="Run `sudo apt install habanalabs-firmware-tools`, from Intel's Gaudi repository.",
)
