"""Asks nvidia-smi. One query says which GPUs there are, and any later call may fail alone."""

from collections.abc import Sequence

from gpufleet_accelerators.children import Output
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import compute_apps, failures, fields, smi_text
from gpufleet_accelerators.nvidia.gpu import Answer, Gpu

TOOL = "nvidia-smi"
_EVERYTHING = (*fields.IDENTITY, *fields.DETAIL, *fields.RECENT)


class _Tool:
    """Runs each command once, and nothing more after one has hung or flooded."""

    def __init__(self, machine: Machine, user: str | None) -> None:
        self._machine = machine
        self._user = user
        self._outputs: dict[tuple[str, ...], Output] = {}
        self.breakdown: Output | None = None

    def run(self, *arguments: str) -> Output:
        if arguments not in self._outputs:
            if self.breakdown:
                return Output(TOOL, failure="was not started again")
            output = self._machine.run(TOOL, *arguments, user=self._user)
            self._outputs[arguments] = output = output or Output(TOOL, failure="has vanished")
            self.breakdown = output if output.failure else None
        return self._outputs[arguments]


def ask(machine: Machine, user: str | None) -> Answer | None:
    """None if the host has no nvidia-smi."""
    if not machine.has_tool(TOOL):
        return None
    tool = _Tool(machine, user)
    answer = _query_what_it_knows(tool)
    if not answer.reached_a_gpu and not _is_final(answer.output):
        answer = _ask_otherwise(tool, answer)
    if answer.reached_a_gpu:
        _add_slices(tool, answer)
        _add_xml(tool, answer)
        _add_cuda_version(tool, answer)
        _add_topology(tool, answer)
        answer.list_processes = lambda: _list_processes(tool)
    elif tool.breakdown:
        answer.output = tool.breakdown
    return answer


def _query_what_it_knows(tool: _Tool) -> Answer:
    """One field that the driver does not know fails the whole query."""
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


def _query(tool: _Tool, asked: Sequence[str], *options: str) -> Answer:
    output = tool.run(f"--query-gpu={','.join(asked)}", "--format=csv", *options)
    rows, damaged = smi_text.query(output.stdout, asked)
    complaints = smi_text.without_handle(output.text)
    warnings = smi_text.with_bad_inforom(output.text)
    for remark in (*complaints, *warnings):
        if gpu := remark.find_in(rows):
            gpu.complete_from(remark)
    rowless = [gpu for gpu in complaints if not gpu.find_in(rows)]
    ended_well = output.status == 0 or (bool(complaints or warnings) and (output.status or 0) > 0)
    return Answer(output, rows + rowless, is_whole=bool(rows) and ended_well and not damaged)


def _is_final(output: Output) -> bool:
    """Whether asking in another way is of no use."""
    return bool(output.failure or failures.condition(output))


def _ask_otherwise(tool: _Tool, failed: Answer) -> Answer:
    listed = smi_text.listing(tool.run("-L").stdout)
    if listed and failed.gpus:
        # An older tool gives up at a lost GPU, unless it is told to leave that one out.
        indexes = ",".join(gpu.words[fields.INDEX] for gpu in listed)
        others = _query(tool, fields.IDENTITY, f"--id={indexes}")
        if others.reached_a_gpu:
            others.gpus += [gpu for gpu in failed.gpus if not gpu.find_in(others.gpus)]
            return others
    if not failed.gpus and (described := _read_xml(tool)[0]):
        return Answer(tool.run("-q", "-x"), [Gpu(gpu.words) for gpu in described], is_whole=True)
    failed.gpus += listed
    return failed


def _add_slices(tool: _Tool, answer: Answer) -> None:
    gpus = [gpu for gpu in answer.gpus if gpu.has_handle]
    if any(gpu.is_set(fields.MIG_MODE) or fields.MIG_MODE not in gpu.words for gpu in gpus):
        for listed in smi_text.listing(tool.run("-L").stdout):
            if gpu := listed.find_in(gpus):
                gpu.slices = listed.slices


def _add_xml(tool: _Tool, answer: Answer) -> None:
    gpus = [gpu for gpu in answer.gpus if gpu.has_handle]
    checked = (fields.ECC_ERRORS, fields.RETIREMENT_PENDING, fields.REMAP_FAILED)
    came_from_xml = any(fields.MINOR in gpu.words for gpu in gpus)
    if not came_from_xml and not any(gpu.slices or set(checked) - gpu.words.keys() for gpu in gpus):
        return
    described, answer.cuda_version = _read_xml(tool)
    for each in described:
        if gpu := each.find_in(gpus):
            gpu.complete_from(each)
            if gpu.slices and each.slices and len(gpu.slices) == len(each.slices):
                for part, sized in zip(gpu.slices, each.slices, strict=True):
                    part.memory_mib, part.pids = sized.memory_mib, sized.pids


def _read_xml(tool: _Tool) -> tuple[list[Gpu], str | None]:
    # Most hosts never need an XML parser in the shim's memory.
    from gpufleet_accelerators.nvidia import smi_xml

    return smi_xml.parse(tool.run("-q", "-x").stdout)


def _add_cuda_version(tool: _Tool, answer: Answer) -> None:
    # Older tools have no --version, and name it above their table.
    for arguments in (["--version"], []):
        answer.cuda_version = answer.cuda_version or smi_text.cuda_version(tool.run(*arguments).stdout)


def _list_processes(tool: _Tool) -> str:
    output = tool.run(*compute_apps.QUERY)
    is_excused = smi_text.without_handle(output.text) or smi_text.with_bad_inforom(output.text)
    return output.stdout if output.status == 0 or (is_excused and (output.status or 0) > 0) else ""


def _add_topology(tool: _Tool, answer: Answer) -> None:
    if sum(gpu.has_handle for gpu in answer.gpus) > 1:
        answer.links, nodes = smi_text.matrix(tool.run("topo", "-m").stdout)
        for gpu in answer.gpus:
            if (index := gpu.number(fields.INDEX)) is not None and index in nodes:
                gpu.words[fields.NUMA_NODE] = nodes[index]
