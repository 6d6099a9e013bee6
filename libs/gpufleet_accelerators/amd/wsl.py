"""Detects AMD GPUs in WSL2 with rocminfo.

There is no KFD or PCI device there, and amd-smi finds no driver.
"""

import re

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators import problems, values
from gpufleet_accelerators.amd import models, smi
from gpufleet_accelerators.card_list import CardList
from gpufleet_accelerators.tools import MAX_ROWS, Listing, Tool


def add_cards(card_list: CardList) -> None:
    machine, tool = card_list.machine, _ROCMINFO
    answer = tool.ask(machine)
    if answer is None:
        tool = smi.tool(machine, ())
        answer = tool.ask(machine)
    if answer is None:
        return
    found = answer.listing and answer.listing.accelerators
    if not found and not answer.output.timed_out and machine.settings.probe_user:
        answer = tool.ask(machine, machine.settings.probe_user) or answer
    if answer.finds_no_devices and not answer.listing:
        card_list.findings.report(
            problems.tool_missing("A rocminfo built for WSL", _ROCMINFO.unknown, _ROCMINFO.install)
        )
    else:
        card_list.merge_answer(tool, answer)


def parse(output: str) -> Listing | None:
    agents = re.split(r"(?m)^Agent [0-9]+[ \t\r]*$", output, maxsplit=MAX_ROWS)[1:]
    gpus = [agent for agent in agents if _field(agent, "Device Type") == "GPU"]
    accelerators = [_accelerator(index, agent) for index, agent in enumerate(gpus)]
    return Listing(accelerators, is_cut_short="*** Done ***" not in output) if agents else None


def _accelerator(index: int, agent: str) -> Accelerator:
    device = values.number(_field(agent, "Chip ID").partition("(")[0], bits=16)
    return Accelerator(
        name=models.exact_name(device, None),
        product=values.text(_field(agent, "Marketing Name")),
        memory_mib=values.mebibytes(_field(agent, "Size").partition("(")[0], "KB"),
        index=index,
        pci_id=f"{models.VENDOR:04x}:{device:04x}" if device else None,
        hardware_id=values.serial(_field(agent, "Uuid").removeprefix("GPU-")),
        compute_capability=values.text(_field(agent, "Name")),
    )


def _field(agent: str, key: str) -> str:
    match = re.search(rf"(?m)^ +{key}:(.*)", agent)
    return match[1].strip() if match else ""


_ROCMINFO = Tool(
    "rocminfo",
    [()],
    parse,
    unknown="it is unknown whether Windows shares an AMD GPU",
    install="Install ROCm for WSL, then check that `rocminfo` lists the GPU.",
)
