"""Asks nvidia-smi. One query says which GPUs there are, and any later call may fail alone."""

import re
from collections.abc import Sequence

from gpufleet_accelerators.children import Output
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import failures, fields, records, smi_text, smi_use
from gpufleet_accelerators.nvidia.gpu import Answer, Gpu
from gpufleet_accelerators.nvidia.smi_tool import TOOL, Tool

_EVERYTHING = (*fields.IDENTITY, *fields.DETAIL, *fields.RECENT)


def ask(machine: Machine, user: str | None) -> Answer | None:
    """None if the host has no nvidia-smi."""
    if not machine.has_tool(TOOL):
        return None
    tool = Tool(machine, user)
    answer = _query_known_fields(tool)
    if not answer.reached_a_gpu and not _is_final(answer.output):
        answer = _ask_by_listing_or_xml(tool, answer)
    if answer.reached_a_gpu:
        _add_slices(tool, answer)
        _add_xml(tool, answer)
        _add_cuda_version(tool, answer)
        _add_topology(tool, answer)
        _add_condition(tool, answer)
        _add_confidential_state(tool, answer)
        answer.read_activity = lambda now: smi_use.read(
            tool if now is machine else Tool(now, user), answer.gpus
        )
    elif tool.breakdown:
        answer.output = tool.breakdown
    return answer


def _query_known_fields(tool: Tool) -> Answer:
    """Queries again with fewer fields until it works, since one unknown field fails the whole query."""
    asked: Sequence[str] = _EVERYTHING
    answer = _query(tool, asked)
    for narrow in (_without_rejected, _before_rejected, None):
        if answer.gpus or _is_final(answer.output) or asked == fields.IDENTITY:
            break
        rejected = smi_text.rejected_field(answer.output.text)
        asked = narrow(asked, rejected) if narrow and rejected and rejected in asked else fields.IDENTITY
        answer = _query(tool, asked)
    return answer


def _without_rejected(asked: Sequence[str], rejected: str) -> tuple[str, ...]:
    family = rejected.partition(".")[0] + "."
    later = asked[asked.index(rejected) :]
    unknown = {rejected, *(name for name in later if name in fields.RECENT or name.startswith(family))}
    return tuple(name for name in asked if name not in unknown)


def _before_rejected(asked: Sequence[str], rejected: str) -> tuple[str, ...]:
    kept = {*asked[: asked.index(rejected)], *fields.IDENTITY} - {rejected}
    return tuple(name for name in asked if name in kept)


def _query(tool: Tool, asked: Sequence[str], *options: str) -> Answer:
    output = tool.run(f"--query-gpu={','.join(asked)}", "--format=csv", *options)
    rows, damaged = smi_text.query(output.stdout, asked)
    complaints = smi_text.without_handle(output.text)
    warnings = smi_text.with_bad_inforom(output.text)
    for note in (*complaints, *warnings):
        if gpu := note.find_in(rows):
            gpu.complete_from(note)
    rowless = [gpu for gpu in complaints if not gpu.find_in(rows)]
    ended_well = output.status == 0 or (bool(complaints or warnings) and (output.status or 0) > 0)
    return Answer(output, rows + rowless, is_complete=bool(rows) and ended_well and not damaged)


def _is_final(output: Output) -> bool:
    """Whether asking in another way is of no use."""
    return bool(output.failure or failures.condition(output))


def _ask_by_listing_or_xml(tool: Tool, failed: Answer) -> Answer:
    listed = smi_text.listing(tool.run("-L").stdout)
    if listed and failed.gpus:
        # An older tool gives up at a lost GPU, unless it is told to leave that one out.
        indexes = ",".join(gpu.raw[fields.INDEX] for gpu in listed)
        others = _query(tool, fields.IDENTITY, f"--id={indexes}")
        if others.reached_a_gpu:
            others.gpus += [gpu for gpu in failed.gpus if not gpu.find_in(others.gpus)]
            return others
    if not failed.gpus and (described := tool.read_xml()[0]):
        return Answer(tool.run("-q", "-x"), [Gpu(gpu.raw) for gpu in described], is_complete=True)
    failed.gpus += listed
    return failed


def _add_slices(tool: Tool, answer: Answer) -> None:
    gpus = [gpu for gpu in answer.gpus if gpu.has_handle]
    if any(gpu.is_set(fields.MIG_MODE) or fields.MIG_MODE not in gpu.raw for gpu in gpus):
        for listed in smi_text.listing(tool.run("-L").stdout):
            if gpu := listed.find_in(gpus):
                gpu.slices = listed.slices


def _add_xml(tool: Tool, answer: Answer) -> None:
    gpus = [gpu for gpu in answer.gpus if gpu.has_handle]
    checked = (fields.ECC_ERRORS, fields.RETIREMENT_PENDING, fields.REMAP_FAILED)
    came_from_xml = any(fields.MINOR in gpu.raw for gpu in gpus)
    needs_it = (gpu.slices or records.is_vgpu(gpu) or set(checked) - gpu.raw.keys() for gpu in gpus)
    if not came_from_xml and not any(needs_it):
        return
    described, answer.cuda_version = tool.read_xml()
    for source in described:
        if gpu := source.find_in(gpus):
            gpu.complete_from(source)
            if gpu.slices and source.slices and len(gpu.slices) == len(source.slices):
                for part, sized in zip(gpu.slices, source.slices, strict=True):
                    part.memory_mib = sized.memory_mib


def _add_cuda_version(tool: Tool, answer: Answer) -> None:
    # Older tools have no --version, and name it above their table.
    for arguments in (["--version"], []):
        answer.cuda_version = answer.cuda_version or smi_text.cuda_version(tool.run(*arguments).stdout)


def _add_condition(tool: Tool, answer: Answer) -> None:
    gpus = [gpu for gpu in answer.gpus if gpu.has_handle]
    in_a_fabric = any(gpu.text(fields.FABRIC_STATE) for gpu in gpus)
    sources = tool.query_optional([name for name in fields.SPEED if in_a_fabric or "fabric" not in name])
    if in_a_fabric and not any(fields.FABRIC_BANDWIDTH in gpu.raw for gpu in sources):
        # Most drivers report a fabric's health only in the XML.
        sources += tool.read_xml()[0]
    if len(gpus) > 1:
        sources += smi_text.nvlinks(tool.run("nvlink", "-s").stdout)
    for source in sources:
        if gpu := source.find_in(gpus):
            gpu.complete_from(source)


def _add_confidential_state(tool: Tool, answer: Answer) -> None:
    is_on = re.search(r"(?i)CC stat(us|e) *: *ON", tool.run("conf-compute", "-f").stdout) or (
        # Several GPUs are protected together, and each then says that it is off.
        "Protected PCIe" in tool.run("conf-compute", "-q").stdout
    )
    if is_on and re.search(r"(?i)ready state *: *not", tool.run("conf-compute", "-grs").stdout):
        for gpu in answer.gpus:
            gpu.raw[fields.CONFIDENTIAL_STATE] = "not-ready"


def _add_topology(tool: Tool, answer: Answer) -> None:
    if sum(gpu.has_handle for gpu in answer.gpus) > 1:
        answer.links, nodes = smi_text.matrix(tool.run("topo", "-m").stdout)
        for gpu in answer.gpus:
            if (index := gpu.number(fields.INDEX)) is not None and index in nodes:
                gpu.raw[fields.NUMA_NODE] = nodes[index]
