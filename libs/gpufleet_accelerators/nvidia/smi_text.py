"""Reads nvidia-smi's text. Warnings and errors may stand anywhere in it."""

import itertools
import re
from collections.abc import Iterator, Sequence

from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.gpu import MAX_GPUS, Gpu, Slice

_MAX_LINE = 2**15
_ALIASES = {
    "gpu_name": fields.PRODUCT,
    "gpu_uuid": fields.UUID,
    "gpu_bus_id": fields.ADDRESS,
    **{fields.before_r535(name): name for name in fields.SPEED},
}
_NO_HANDLE = re.compile(
    r"Unable to determine the device handle for gpu ?(?:[0-9]+: )?([0-9a-f:.]+): (.+)", re.IGNORECASE
)
_BAD_INFOROM = re.compile(r"infoROM is corrupted at gpu ([0-9a-f:.]+)", re.IGNORECASE)
_LISTED_GPU = re.compile(r"GPU ([0-9]+): (.{1,200}) \(UUID: (\S{1,100})\)")
_LISTED_SLICE = re.compile(r"MIG (\S+) +Device +[0-9]+: \(UUID: (MIG-[\w/-]+)\)", re.ASCII)
_MATRIX_GPU = re.compile(r"GPU([0-9]{1,4})")
_MATRIX_CELL = re.compile(r"[A-Z]+[0-9]*")


def query(text: str, asked: Sequence[str]) -> tuple[list[Gpu], bool]:
    """The rows of `--query-gpu`, and whether one of them was damaged."""
    columns = list(asked)
    gpus: list[Gpu] = []
    damaged = False
    for line in _lines(text):
        cells = line.split(",")
        header = [re.sub(r" \[[^\[]*\]$", "", cell.strip()) for cell in cells]
        header = [_ALIASES.get(name, name) for name in header]
        if not gpus and set(header) & set(asked):
            columns = header
        elif gpu := _row(cells, columns):
            gpus.append(gpu)
        elif re.match(r"[0-9]+(,|$)", line):
            damaged = True
    return gpus[:MAX_GPUS], damaged


def _row(cells: list[str], columns: list[str]) -> Gpu | None:
    surplus = len(cells) - len(columns)
    if surplus > 0 and fields.PRODUCT in columns:
        # The tool quotes nothing, and only a name can hold a comma.
        at = columns.index(fields.PRODUCT)
        cells = [*cells[:at], ",".join(cells[at : at + surplus + 1]), *cells[at + surplus + 1 :]]
    if len(cells) != len(columns):
        return None
    gpu = Gpu({name: cell.strip().strip('"') for name, cell in zip(columns, cells, strict=True)})
    if gpu.text(fields.ADDRESS) and not gpu.address:
        # Its cells are not under the columns that were asked for.
        return None
    if gpu.uuid or gpu.address:
        return gpu
    is_numbered = fields.INDEX not in columns or gpu.number(fields.INDEX) is not None
    return gpu if is_numbered and not gpu.text(fields.UUID) else None


def rejected_field(text: str) -> str | None:
    match = re.search(r'Field "([\w.]{1,100})" is not a valid field', text)
    return match[1] if match else None


def without_handle(text: str) -> list[Gpu]:
    matches = filter(None, map(_NO_HANDLE.match, _lines(text)))
    errors = {match[1]: match[2] for match in itertools.islice(matches, MAX_GPUS)}
    return [Gpu({fields.ADDRESS: address, fields.HANDLE_ERROR: error}) for address, error in errors.items()]


def with_bad_inforom(text: str) -> list[Gpu]:
    addresses = _BAD_INFOROM.findall(text)[:MAX_GPUS]
    return [Gpu({fields.ADDRESS: address, "inforom": "[Corrupted infoROM]"}) for address in addresses]


def listing(text: str) -> list[Gpu]:
    """The GPUs of `-L`, with their MIG slices."""
    gpus: list[Gpu] = []
    slices: list[Slice] = []
    for line in _lines(text):
        if match := _LISTED_GPU.fullmatch(line):
            slices = []
            words = {fields.INDEX: match[1], fields.PRODUCT: match[2], fields.UUID: match[3]}
            gpus.append(Gpu(words, slices))
        elif match := _LISTED_SLICE.fullmatch(line):
            slices.append(Slice(uuid=match[2], profile=match[1]))
    return gpus[:MAX_GPUS]


def nvlinks(text: str) -> list[Gpu]:
    """The GPUs of `nvlink -s` that have links, with how many are up and down."""
    gpus: list[Gpu] = []
    for line in _lines(text):
        if match := _LISTED_GPU.fullmatch(line):
            gpus.append(Gpu({fields.UUID: match[3]}))
        elif gpus and "all links are inactive" in line.lower():
            gpus[-1].raw[fields.NVLINKS_UP] = "0"
        elif gpus and re.match(r"Link [0-9]+:", line):
            gpus[-1].raw.setdefault(fields.NVLINKS_UP, "0")
            name = fields.NVLINKS_DOWN if "inactive" in line.lower() else fields.NVLINKS_UP
            gpus[-1].raw[name] = str((gpus[-1].number(name) or 0) + 1)
    return [gpu for gpu in gpus[:MAX_GPUS] if fields.NVLINKS_UP in gpu.raw]


def matrix(text: str) -> tuple[dict[tuple[int, int], str], dict[int, str]]:
    """From `topo -m`: the link of each pair of indexes, and the NUMA node of each index."""
    columns: list[int] = []
    links: dict[tuple[int, int], str] = {}
    nodes: dict[int, str] = {}
    has_nodes = "NUMA Affinity" in text
    for line in _lines(re.sub(r"\x1b\[[0-9;]*m", "", text)):
        words = line.split()
        labels = [int(match[1]) for match in map(_MATRIX_GPU.fullmatch, words[:MAX_GPUS]) if match]
        if not labels or not _MATRIX_GPU.fullmatch(words[0]):
            continue
        if "X" not in words:
            columns = columns or labels
            continue
        row = labels[0]
        cells = list(itertools.takewhile(_MATRIX_CELL.fullmatch, words[1:]))
        links |= {(row, column): cell for column, cell in zip(columns, cells, strict=False) if row < column}
        affinities = words[1 + len(cells) :]
        if has_nodes and len(affinities) > 1:
            nodes[row] = affinities[1]
    return links, nodes


def cuda_version(text: str) -> str | None:
    """From `--version`, or from the head of the table."""
    match = re.search(r"CUDA(?: UMD)? Version *: *([0-9]{1,3}\.[0-9]{1,3})", text, re.IGNORECASE)
    return match[1] if match else None


def _lines(text: str) -> Iterator[str]:
    lines = (line.strip() for line in text.splitlines() if line and len(line) <= _MAX_LINE)
    return itertools.islice(filter(None, lines), 16 * MAX_GPUS)
