"""Reads a task's `resources`."""

import math
import re
from collections.abc import Callable

from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet_cli.tasks import values
from gpufleet_cli.tasks.values import Fields
from gpufleet_documents import Node
from gpufleet_offers import ranges
from gpufleet_offers.ranges import Range, SpecError
from gpufleet_offers.spec import VENDORS, parse_gpu
from gpufleet_rpc.errors import InvalidArgumentError

KEYS = ("gpu", "cpu", "memory", "shm_size", "disk")
_NAME_THE_MODELS = "Name the models, or the `memory` of each GPU."
_NO_ARCHITECTURE = "A CPU architecture is not supported. Leave it out, and choose hosts with `fleets`."


def read(fields: Fields, spec: JobSpec) -> list[str]:
    """Fills in what the job needs, and returns the warnings."""
    warnings = []
    if node := fields.get("gpu"):
        text = _gpu_spec(node)
        try:
            count = parse_gpu(text).count
        except InvalidArgumentError as error:
            raise node.place.error(str(error)) from None
        if count.low:
            spec.gpu.spec = text
        # A spec without a count is common, and asks for one.
        if count.low < count.high and count != Range(1):
            fewest = f"A job gets the fewest GPUs that its range allows, which is {count.low:.0f}."
            warnings.append(values.warning(node, fewest))
    if node := fields.get("cpu"):
        spec.cpus = _cpus(node).low
    if node := fields.get("memory"):
        spec.memory_mib = math.ceil(_range(node, ranges.gigabytes).low * 1024)
    spec.may_exceed = bool(spec.cpus or spec.memory_mib)
    if node := fields.get("disk"):
        warnings.append(values.warning(node, "`disk` is not checked. A job uses the disk that its host has."))
    return warnings


def shm_bytes(fields: Fields) -> int:
    if not (node := fields.get("shm_size")):
        return 0
    size = _range(node, ranges.gigabytes)
    if size.low != size.high:
        raise node.expected("one size, such as 16GB")
    return int(size.low * 2**30)


def _gpu_spec(node: Node) -> str:
    if not isinstance(node.value, dict):
        return node.text()
    fields = node.fields(("vendor", "name", "count", "memory", "total_memory", "compute_capability"))
    for key in ("total_memory", "compute_capability"):
        if key in fields:
            raise values.refusal(fields[key], f"`{key}` is not supported. {_NAME_THE_MODELS}")
    parts = []
    if vendor := fields.get("vendor"):
        if vendor.text().lower() not in VENDORS:
            raise vendor.expected(f"one of {', '.join(VENDORS)}")
        parts.append(vendor.text())
    if (names := fields.get("name")) and names.value != []:
        parts.append(",".join(map(_model, names.value if isinstance(names.value, list) else [names])))
    if memory := fields.get("memory"):
        parts.append(_written(_range(memory, ranges.gigabytes), "GB"))
    if count := fields.get("count"):
        parts.append(_written(_range(count, ranges.counts)))
    return ":".join(parts) or "1.."


def _model(node: Node) -> str:
    """In a spec, anything else would be read as a count or a size."""
    if not re.fullmatch(r"[A-Za-z][^:]*", node.text()):
        raise node.expected("a model that starts with a letter, such as H100 or RTX4090")
    return node.text()


def _cpus(node: Node) -> Range:
    if isinstance(node.value, dict):
        fields = node.fields(("count", "arch", "min", "max"))
        if "arch" in fields:
            raise values.refusal(fields["arch"], _NO_ARCHITECTURE)
        node = fields.get("count", node)
    elif re.search(r"(?i)x86|arm", node.written):
        raise node.place.error(_NO_ARCHITECTURE)
    return _range(node, ranges.counts)


def _range(node: Node, parse: Callable[[str], Range]) -> Range:
    if isinstance(node.value, dict):
        ends = node.fields(("min", "max"))
        text = "..".join(ends[end].text() if end in ends else "" for end in ("min", "max"))
    else:
        text = node.text()
    try:
        return parse(text.replace(" ", "")[:100])
    except SpecError as error:
        raise node.place.error(f"In `{(node.key or node).written}`: {error}") from None


def _written(allowed: Range, unit: str = "") -> str:
    low, high = (f"{end:f}".rstrip("0").rstrip(".") + unit for end in (allowed.low, allowed.high))
    return low if low == high else f"{low}..{'' if allowed.high == math.inf else high}"
