"""Completes instance names in the shell. It answers quickly and never prints an error."""

import contextlib
import re
import threading
from collections.abc import Mapping
from typing import Any

from gpufleet.client import Client
from gpufleet.errors import GpufleetError

TIMEOUT_SECONDS = 1.0
# A shell would expand anything else.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9._-]+")


def instance_names(flags: Mapping[str, Any], prefix: str) -> list[str]:
    """The names with this prefix that arrive before the timeout."""
    names: list[str] = []

    def collect() -> None:
        given: dict[str, Any] = {name: flags.get(name) for name in ("state_dir", "ca_cert", "insecure")}
        with (
            contextlib.suppress(GpufleetError),
            Client(str(flags.get("server") or ""), timeout=TIMEOUT_SECONDS, **given) as client,
        ):
            for instance in client.list_instances():
                names.append(instance.name)

    thread = threading.Thread(target=collect, daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    return [name for name in list(names) if name.startswith(prefix) and _PLAIN_NAME.fullmatch(name)]
