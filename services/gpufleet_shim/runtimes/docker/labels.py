"""Writes and reads the labels that mark containers, networks and volumes as gpufleet's."""

import dataclasses
import json
import re

from gpufleet_shim.runtimes.containers import Record

PREFIX = "gpufleet."
SHIM = "gpufleet.shim"
PROJECT = "gpufleet.project"
SERVICE = "gpufleet.service"
RECORD = "gpufleet.record"
DIGEST = "gpufleet.digest"
# On a network or a volume that a user made.
USER = "gpufleet.user"
ANONYMOUS_VOLUME = re.compile(r"[0-9a-f]{64}")
# Ends a new container's name until the one that it replaces is gone.
REPLACEMENT_SUFFIX = ".gpufleet-new"


def for_container(record: Record, shim_id: str) -> dict[str, str]:
    whole = json.dumps(dataclasses.asdict(record), separators=(",", ":"))
    return {SHIM: shim_id, PROJECT: record.project, SERVICE: record.service, RECORD: whole}


def record_of(name: str, labels: dict[str, str]) -> Record | None:
    """Reads the record of a container that some shim made.

    The name must match too, because `docker commit` hands labels on to other people's containers.
    """
    try:
        written = json.loads(labels[RECORD])
        record = Record(**{field.name: written[field.name] for field in _FIELDS if field.name in written})
    except (KeyError, TypeError, ValueError):
        return None
    return record if name.removesuffix(REPLACEMENT_SUFFIX) == record.name else None


_FIELDS = dataclasses.fields(Record)
