"""The facts of a host that have nothing to do with accelerators."""

import os
import re
from collections.abc import Callable

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_accelerators.addresses import own_addresses
from gpufleet_accelerators.machine import Machine


def describe(machine: Machine) -> InstanceInfo:
    def ask(path: str, on_real_host: Callable[[], str]) -> str | None:
        return machine.read(path) or (on_real_host() if machine.is_real else None)

    cpuinfo = machine.read("proc/cpuinfo") or ""
    return InstanceInfo(
        hostname=ask("proc/sys/kernel/hostname", lambda: os.uname().nodename)
        or machine.read("etc/hostname")
        or None,
        kernel=ask("proc/sys/kernel/osrelease", lambda: os.uname().release)
        or _first(r"^Linux version (\S+)", machine.read("proc/version")),
        architecture=machine.architecture(),
        os=_os_name(machine),
        boot_id=machine.read("proc/sys/kernel/random/boot_id") or None,
        cpu_count=_cpu_count(machine) or len(re.findall(r"(?m)^processor\s*:", cpuinfo)) or None,
        cpu_model=_first(r"^model name[ \t]*:[ \t]*(\S.*)", cpuinfo),
        memory_mib=memory_mib(machine),
        disk_mib=machine.disk_mib(),
        addresses=own_addresses(machine),
        wsl=machine.is_wsl,
    )


def memory_mib(machine: Machine) -> int | None:
    kib = _first(r"^MemTotal:\s*([0-9]{1,12}) kB", machine.read("proc/meminfo"))
    return int(kib or 0) // 1024 or None


def _cpu_count(machine: Machine) -> int | None:
    online = machine.read("sys/devices/system/cpu/online") or ""
    spans = [re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", span) for span in online.split(",")[:10_000]]
    if not all(spans):
        return None
    return sum(len(range(int(span[1]), int(span[2] or span[1]) + 1)) for span in spans if span)


def _os_name(machine: Machine) -> str | None:
    release = machine.read_fields("etc/os-release", "=") or machine.read_fields("usr/lib/os-release", "=")
    return (release.get("PRETTY_NAME") or release.get("NAME") or "").strip("\"'") or None


def _first(pattern: str, text: str | None) -> str | None:
    match = re.search(pattern, text or "", re.MULTILINE)
    return match[1].strip() if match else None
