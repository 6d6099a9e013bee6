"""Runs nvidia-smi during one detection."""

from collections.abc import Sequence

from gpufleet_accelerators.children import Output
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.nvidia import fields, smi_text
from gpufleet_accelerators.nvidia.gpu import Gpu

TOOL = "nvidia-smi"


class Tool:
    """Runs nvidia-smi and caches each command's output.

    After a hang or a flood of output, it runs nothing more.
    """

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

    def query_optional(self, names: Sequence[str]) -> list[Gpu]:
        """Queries these fields, leaving out those that the driver rejects."""
        while names:
            # With the UUID first, a row could pass for a process's.
            asked = (fields.INDEX, fields.UUID, *names)
            output = self.run(f"--query-gpu={','.join(asked)}", "--format=csv")
            rejected = smi_text.rejected_field(output.text) or ""
            if rejected not in names:
                return smi_text.query(output.stdout, asked)[0]
            if rejected != fields.before_r535(rejected):
                names = list(map(fields.before_r535, names))
            else:
                newer = names[names.index(rejected) :]
                family = rejected.partition(".")[0]
                names = [name for name in names if name not in newer or name.partition(".")[0] != family]
        return []

    def read_xml(self) -> tuple[list[Gpu], str | None]:
        # Most hosts never need an XML parser in the shim's memory.
        from gpufleet_accelerators.nvidia import smi_xml

        return smi_xml.parse(self.run("-q", "-x").stdout)
