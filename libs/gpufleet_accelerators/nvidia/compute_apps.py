"""Reads the table of `nvidia-smi --query-compute-apps`, which the NVML child prints too."""

import re

from gpufleet_accelerators import values
from gpufleet_accelerators.use.processes import Process

QUERY = ("--query-compute-apps=gpu_uuid,pid,process_name", "--format=csv")
# The name is last, because it may hold commas.
ROW = re.compile(r"(?m)^((?:GPU-|MIG-|[0-9a-f]{8}-)[\w/-]+), ([^,\n]*),(.*)")
_HEADER = re.compile(r"(?m)^gpu_uuid, pid, process_name\r?$")
# Any other line is a warning.
_STARTS_AS_A_ROW = re.compile(r"GPU-|MIG-|N/A|[0-9\[,]")

# By the UUID of a GPU or a slice. None stands for processes that the driver would not name.
Table = dict[str, list[Process | None]]


def parse(text: str) -> Table | None:
    """None for anything but this table. Only its header tells an idle host from a tool that ignored us."""
    header = _HEADER.search(text)
    if header is None:
        return None
    table: Table = {}
    for line in text[header.end() :].split("\n"):
        if row := ROW.match(line):
            pid = values.number(row[2])
            table.setdefault(row[1], []).append(Process(pid, row[3].strip()) if pid else None)
        elif _STARTS_AS_A_ROW.match(line):
            return None
    return table
