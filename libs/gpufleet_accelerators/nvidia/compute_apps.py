"""Reads the table of `nvidia-smi --query-compute-apps`. The NVML child prints it too, with each type."""

import re

from gpufleet_accelerators import values
from gpufleet_accelerators.use.processes import Process

QUERY = ("--query-compute-apps=gpu_uuid,pid,used_memory,process_name", "--format=csv")
# The name is last, because it may hold commas. A capture of release 0.1.0 has no memory.
ROW = re.compile(
    r"(?m)^(?P<uuid>(?:GPU-|MIG-|[0-9a-f]{8}-)[\w/-]+), (?P<pid>[^,\n]*),"
    r"(?: (?:(?P<memory>[0-9]{1,9}) MiB|\[[^,\n]*\]|N/A),(?: (?P<context>C|G|C\+G),)?)?(?P<name>.*)"
)
_HEADER = re.compile(r"(?m)^gpu_uuid, pid, (used_(gpu_)?memory( \[MiB\])?, (type, )?)?process_name\r?$")
# Any other line is a warning.
_STARTS_AS_A_ROW = re.compile(r"GPU-|MIG-|N/A|[0-9\[,]")

# By the UUID of a GPU or a slice. None stands for processes that the driver would not name.
Table = dict[str, list[Process | None]]


def parse(text: str) -> Table | None:
    """The processes by GPU, or None if the text is not this table.

    The header is required: without it, an idle host looks the same as a tool that ignored the query.
    """
    header = _HEADER.search(text)
    if header is None:
        return None
    table: Table = {}
    for line in text[header.end() :].split("\n"):
        if row := ROW.match(line):
            pid, memory_mib = values.number(row["pid"]), values.number(row["memory"])
            process = Process(pid, row["name"].strip(), memory_mib, row["context"] or "") if pid else None
            table.setdefault(row["uuid"], []).append(process)
        elif _STARTS_AS_A_ROW.match(line):
            return None
    return table
