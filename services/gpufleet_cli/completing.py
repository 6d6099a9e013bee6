"""Instance names for the Tab key, which must neither keep anyone waiting nor print an error."""

import contextlib
import re
import threading
from collections.abc import Mapping
from typing import Any

from gpufleet.client import Client
from gpufleet.errors import GpufleetError

PATIENCE_SECONDS = 1.0
# A shell would expand anything else.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9._-]+")


def instance_names(flags: Mapping[str, Any], prefix: str) -> list[str]:
    """Those that have arrived when patience runs out."""
    names: list[str] = []

    def collect() -> None:
        given: dict[str, Any] = {name: flags.get(name) for name in ("state_dir", "ca_cert", "insecure")}
        with (
            contextlib.suppress(GpufleetError),
            Client(str(flags.get("server")), timeout=PATIENCE_SECONDS, **given) as client,
        ):
            for instance in client.list_instances():
                names.append(instance.name)

    asking = threading.Thread(target=collect, daemon=True)
    asking.start()
    asking.join(PATIENCE_SECONDS)
    return [name for name in list(names) if name.startswith(prefix) and _PLAIN_NAME.fullmatch(name)]
