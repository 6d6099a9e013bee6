"""Looks at the machine as the engine sees it, which a shim in a container or with a `--root` does not."""

import contextlib
import ipaddress
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from gpufleet_shim.runtimes.docker import engine_view
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.ports import Port

# The state of a socket that waits for others, as /proc/net writes it.
_LISTENING = {"tcp": "0A", "udp": "07"}
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


def lacks(host: Host, path: str) -> bool:
    """False if that cannot be known."""
    if (process := _process(host)) and os.access(process / "root/dev", os.X_OK):
        return _is_missing(f"{process}/root/{path}")
    files = host.files()
    if not files.is_real and os.path.ismount(files.locate("dev")):
        return _is_missing(files.locate(path))
    is_engines = (host.engine_url or "").startswith("unix://") and not any(
        map(os.path.exists, _CONTAINER_MARKS)
    )
    return is_engines and _is_missing(path)


def listeners(host: Host) -> list[Port]:
    """The ports that processes listen on. Empty if the engine's process cannot be seen."""
    process = _process(host)
    return [port for protocol in _LISTENING for port in _listening(process, protocol)] if process else []


def _is_missing(path: str) -> bool:
    try:
        os.lstat(path)
    except PermissionError:
        return False
    except (OSError, ValueError):
        return True
    return False


def _process(host: Host) -> Path | None:
    """The folder in /proc of whoever made the engine's socket: the engine, or systemd on its behalf."""
    url = host.engine_url or ""
    pid = engine_view.pid_behind(url.removeprefix("unix://")) if url.startswith("unix://") else None
    return Path(f"/proc/{pid}") if pid else None


def _listening(process: Path, protocol: str) -> Iterator[Port]:
    for table in (protocol, f"{protocol}6"):
        with contextlib.suppress(OSError), (process / "net" / table).open() as rows:
            for _, local, _, state, *_ in map(str.split, rows):
                if state == _LISTENING[protocol]:
                    address, _, number = local.partition(":")
                    yield Port(_address(address), int(number, 16), protocol)


def _address(written: str) -> str:
    words = [int(written[start : start + 8], 16) for start in range(0, len(written), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    if isinstance(address, ipaddress.IPv6Address):
        # Such a socket takes IPv4 too, unless it has asked not to.
        return "" if address.is_unspecified else str(address.ipv4_mapped or address)
    return str(address)
