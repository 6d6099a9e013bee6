"""One host in full."""

from collections.abc import Iterable, Iterator

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.health_pb2 import Health
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import Problem
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_cli.text import layout, topology, words
from gpufleet_rpc.errors import printable

_MARKS = ("integrated", "virtual", "unified_memory", "whole_host_only", "stale")


def instance(shown: Instance) -> Iterator[str]:
    since = shown.status_time.ToDatetime().strftime("%Y-%m-%d %H:%M:%S UTC")
    about = [
        ("Name", shown.name + (" (simulated)" if shown.simulated else "")),
        ("Id", shown.id),
        ("Fleet", shown.fleet),
        ("Shim", shown.address),
        ("Status", words.enum_word(shown, "status")),
        ("Since", since),
        ("Why", shown.status_message),
    ]
    return report(shown.info, shown.health, about) if shown.HasField("info") else layout.labelled(about)


def report(info: InstanceInfo, health: Health, about: Iterable[tuple[str, str]] = ()) -> Iterator[str]:
    yield from layout.labelled([*about, *_facts(info), ("Health", words.enum_word(health, "status"))])
    yield ""
    if info.accelerators:
        yield from _accelerators(info, health)
    else:
        yield "No accelerators." if words.gpus(info) == words.NONE else "Its accelerators are unknown."
    if drawing := list(topology.draw(info)):
        yield from ("", *drawing)
    for problem in info.problems:
        yield from ("", *explained(problem))


def explained(problem: Problem) -> Iterator[str]:
    subject = problem.accelerator_id or problem.vendor
    title = printable(problem.code + (f" ({subject})" if subject else ""))
    yield f"{layout.coloured(words.enum_word(problem, 'severity'))}: {title}"
    yield from layout.labelled(
        [("Seen", problem.message), ("Cause", problem.cause), ("Fix", problem.fix)], "  "
    )


def _facts(info: InstanceInfo) -> list[tuple[str, str]]:
    def joined(*parts: object) -> str:
        return ", ".join(str(part) for part in parts if part)

    return [
        ("Host name", info.hostname),
        ("System", joined(info.os, info.kernel and f"Linux {info.kernel}", info.wsl and "WSL2")),
        ("CPUs", joined(info.cpu_count, info.cpu_model, info.architecture)),
        ("Memory", words.gigabytes(info.memory_mib) if info.memory_mib else ""),
        ("Disk", words.gigabytes(info.disk_mib) if info.disk_mib else ""),
        ("Addresses", joined(*info.addresses)),
        ("gpufleet", info.shim_version),
        *(("Driver", joined(*_driver(driver))) for driver in info.drivers),
    ]


def _driver(driver: GpuDriver) -> Iterator[str]:
    yield f"{driver.vendor} {words.driver_version(driver)}"
    if not driver.version:
        yield "version unknown"
    if driver.cuda_version:
        yield f"up to CUDA {driver.cuda_version}"
    if driver.HasField("open_module"):
        yield "open module" if driver.open_module else "proprietary module"


def _accelerators(info: InstanceInfo, health: Health) -> Iterator[str]:
    verdicts = {each.accelerator_id: words.enum_word(each, "status") for each in health.accelerators}
    numbered = list(enumerate(info.accelerators))
    yield from layout.table(
        ["#", "GPU", "MEMORY", "HEALTH", "ID"],
        (
            [
                str(number),
                words.model(each),
                words.memory(each),
                verdicts.get(each.id, words.UNKNOWN),
                each.id,
            ]
            for number, each in numbered
        ),
    )
    yield ""
    numbers = {each.id: number for number, each in numbered}
    parents = {each.parent_id for each in info.accelerators}
    yield from layout.table(
        ["#", "PCI", "NUMA", "PRODUCT"],
        (
            [
                str(number),
                each.pci_address or words.NONE,
                str(each.numa_node) if each.HasField("numa_node") else words.NONE,
                ", ".join(filter(None, _description(each, numbers.get(each.parent_id), each.id in parents))),
            ]
            for number, each in numbered
        ),
    )


def _description(accelerator: Accelerator, parent_number: int | None, is_split: bool) -> Iterator[str]:
    if parent_number is not None:
        yield f"{accelerator.profile} slice of #{parent_number}"
    else:
        yield accelerator.product or accelerator.pci_id
    if accelerator.HasField("partition"):
        yield f"{accelerator.profile} partition {accelerator.partition}".strip()
    yield from (mark.replace("_", " ") for mark in _MARKS if getattr(accelerator, mark))
    if not accelerator.allocatable:
        yield "split" if is_split else "not allocatable"
