"""The fleet's table."""

from collections.abc import Iterable, Iterator

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE, Instance
from gpufleet_cli.text import layout, words

SIMULATED = "simulated"


def table(instances: Iterable[Instance], *, verbose: bool) -> Iterator[str]:
    header = ["NAME", "FLEET", "GPU", *(["DRIVER"] if verbose else []), "STATUS", "HEALTH"]
    return layout.table(header, (row(instance, verbose=verbose) for instance in instances))


def row(instance: Instance, *, verbose: bool) -> list[str]:
    known = instance.HasField("info")
    # Hardware stays as it was when a host goes silent. Its health may not.
    is_gone = instance.status == INSTANCE_STATUS_UNREACHABLE
    needs_mark = instance.simulated and instance.fleet != SIMULATED
    return [
        instance.name,
        f"{instance.fleet} ({SIMULATED})" if needs_mark else instance.fleet,
        words.gpus(instance.info) if known else words.UNKNOWN,
        *([words.drivers(instance.info) if known else words.UNKNOWN] if verbose else []),
        words.enum_word(instance, "status"),
        words.UNKNOWN if is_gone else words.enum_word(instance.health, "status"),
    ]
