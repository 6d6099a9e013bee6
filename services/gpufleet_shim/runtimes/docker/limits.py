"""Reads and compares limits on CPU and memory, which the engine can change in place and never clear."""

from gpufleet_docker.engine import Json
from gpufleet_shim.runtimes.docker import engine_kind

NAMES = (
    *("NanoCpus", "CpuShares", "CpuPeriod", "CpuQuota", "CpuRealtimePeriod", "CpuRealtimeRuntime"),
    *("CpusetCpus", "CpusetMems", "Memory", "MemorySwap", "MemoryReservation"),
)


def of(host_config: Json) -> Json:
    limits = {name: host_config[name] for name in NAMES if host_config.get(name)}
    if limits.get("Memory", 0) > 0:
        # The engine's default. An update must send it, or the old value would cap the memory.
        limits.setdefault("MemorySwap", 2 * limits["Memory"])
    return limits


def differences(actual: Json, wanted: Json, engine_info: Json) -> list[str]:
    ignored = set() if engine_info.get("SwapLimit", True) else {"MemorySwap"}
    # Podman reports a limit on CPU time in both of its forms.
    if engine_kind.podman_version(engine_info) and wanted.keys() & {"NanoCpus", "CpuQuota"}:
        ignored |= {"NanoCpus", "CpuPeriod", "CpuQuota"} - wanted.keys()
    return [name for name in NAMES if actual.get(name) != wanted.get(name) and name not in ignored]
