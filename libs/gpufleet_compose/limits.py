"""Reads a service's resource limits, replicas and restart policy, set directly or under `deploy`."""

from collections.abc import Callable
from dataclasses import dataclass

from gpufleet_compose import units
from gpufleet_compose.context import Context
from gpufleet_compose.values import (
    Fields,
    Json,
    Table,
    choice,
    fields,
    flag,
    integer,
    items,
    matching,
    one_of,
    part,
    required,
    spelt,
    translate,
)
from gpufleet_documents import Node

MAX_REPLICAS = 1000
_ULIMITS = (
    "as core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime sigpending stack"
)
_OR_UNLIMITED = integer(-1)


def ulimits(node: Node) -> list[Json]:
    return [_ulimit(name, child) for name, child in sorted(fields(node, _ULIMITS.split()).items())]


def _ulimit(name: str, node: Node) -> Json:
    if node.value == {}:
        # How `docker compose config --format json` writes 0.
        node = part(node, "0")
    given = fields(node, ("soft", "hard")) if isinstance(node.value, dict) else {"soft": node, "hard": node}
    return {"Name": name} | {
        key.title(): _OR_UNLIMITED(required(given, key, node)) for key in ("soft", "hard")
    }


def _by_device(key: str, read: Callable[[Node], int]) -> Callable[[Node], list[Json]]:
    def one(node: Node) -> Json:
        # `docker compose config --format json` writes these keys with a capital.
        given = {
            name.lower(): child for name, child in fields(node, ("path", "Path", key, key.title())).items()
        }
        return {"Path": spelt(required(given, "path", node)), key.title(): read(required(given, key, node))}

    return lambda node: list(map(one, items(node)))


_WEIGHT = integer(0, 1000)
_BLOCK_IO: Table = {
    "weight": ("BlkioWeight", _WEIGHT),
    "weight_device": ("BlkioWeightDevice", _by_device("weight", _WEIGHT)),
    "device_read_bps": ("BlkioDeviceReadBps", _by_device("rate", units.size)),
    "device_write_bps": ("BlkioDeviceWriteBps", _by_device("rate", units.size)),
    "device_read_iops": ("BlkioDeviceReadIOps", _by_device("rate", units.size)),
    "device_write_iops": ("BlkioDeviceWriteIOps", _by_device("rate", units.size)),
}
LIMITS: Table = {
    "cpus": ("NanoCpus", units.nano_cpus),
    "cpu_shares": ("CpuShares", integer()),
    "cpu_period": ("CpuPeriod", integer()),
    "cpu_quota": ("CpuQuota", _OR_UNLIMITED),
    "cpu_rt_period": ("CpuRealtimePeriod", integer()),
    "cpu_rt_runtime": ("CpuRealtimeRuntime", _OR_UNLIMITED),
    "cpuset": ("CpusetCpus", matching(r"[0-9,-]*", "CPUs such as 0-7 or 0,2")),
    "mem_limit": ("Memory", units.size),
    "mem_reservation": ("MemoryReservation", units.size),
    "memswap_limit": ("MemorySwap", units.size_or_unlimited),
    "mem_swappiness": ("MemorySwappiness", integer(-1, 100)),
    "oom_kill_disable": ("OomKillDisable", flag),
    "oom_score_adj": ("OomScoreAdj", integer(-1000, 1000)),
    "pids_limit": ("PidsLimit", _OR_UNLIMITED),
    "shm_size": ("ShmSize", units.size),
    "ulimits": ("Ulimits", ulimits),
}
_LIMIT_TWINS = {"cpus": "cpus", "memory": "mem_limit", "pids": "pids_limit"}
_SWARM = "Only Docker Swarm reads it."
_UNREAD = {
    **dict.fromkeys(("endpoint_mode", "rollback_config", "update_config"), _SWARM),
    "labels": f"{_SWARM} Put `labels` in the service itself.",
    "placement": f"{_SWARM} Name hosts with `x-machines`, or a kind of GPU with `x-gpu`.",
}
_UNREAD_RESERVATIONS = {"cpus": _SWARM, "generic_resources": f"{_SWARM} Ask for GPUs with `gpus` or `x-gpu`."}
_UNREAD_POLICY = dict.fromkeys(("delay", "window"), _SWARM)
_MODE = one_of("replicated", "global", "replicated-job", "global-job")
_RESTART = matching(
    r"|no|none|any|always|unless-stopped|on-failure(:[0-9]{1,9})?",
    "no, always, unless-stopped or on-failure[:TIMES]",
)
_CONDITIONS = {"none": "no", "any": "always"} | {
    name: name for name in ("no", "always", "on-failure", "unless-stopped")
}


@dataclass(frozen=True)
class Deploy:
    """A service's resource limits, restart policy, replica count and device reservations."""

    host_config: Json
    replicas: int
    devices: Node | None


def deploy(service: Fields, context: Context) -> Deploy:
    given = fields(service.get("deploy"), ("mode", "replicas", "resources", "restart_policy", *_UNREAD))
    resources = fields(given.get("resources"), ("limits", "reservations"))
    limits = fields(resources.get("limits"), _LIMIT_TWINS)
    reservations = fields(resources.get("reservations"), ("memory", "devices", *_UNREAD_RESERVATIONS))
    policy = fields(given.get("restart_policy"), ("condition", "max_attempts", *_UNREAD_POLICY))
    is_replicated = "mode" not in given or _MODE(given["mode"]) == "replicated"
    context.warn_of_unread(given, _UNREAD | ({} if is_replicated else {"mode": _SWARM}))
    context.warn_of_unread(reservations, _UNREAD_RESERVATIONS)
    context.warn_of_unread(policy, _UNREAD_POLICY)

    twins = {_LIMIT_TWINS[key]: node for key, node in limits.items()}
    twins |= {"mem_reservation": reservations["memory"]} if "memory" in reservations else {}
    twins |= {"scale": given["replicas"]} if "replicas" in given else {}
    table: Table = {**LIMITS, "scale": ("Replicas", integer(0, MAX_REPLICAS))}
    config = translate(service | twins, table)
    for key in twins.keys() & service.keys():
        name, read = table[key]
        if read(service[key]) != config[name]:
            raise service[key].place.error(f"`{key}` differs from its twin at {twins[key].place}. Keep one.")
    replicas = config.pop("Replicas", 1)
    return Deploy(
        config | _block_io(service.get("blkio_config")) | _restart(service, policy, context),
        replicas,
        reservations.get("devices"),
    )


def _block_io(node: Node | None) -> Json:
    return translate(fields(node, _BLOCK_IO), _BLOCK_IO)


def _restart(service: Fields, policy: Fields, context: Context) -> Json:
    name, _, times = (_RESTART(service["restart"]) if "restart" in service else "").partition(":")
    name, attempts = _CONDITIONS.get(name, ""), int(times or 0)
    if policy:
        name = choice(_CONDITIONS)(policy["condition"]) if "condition" in policy else ""
        attempts = integer()(policy["max_attempts"]) if "max_attempts" in policy else 0
        if attempts and name != "on-failure":
            context.warn_of_unread(policy, {"max_attempts": "It needs `condition: on-failure`."})
            attempts = 0
    return {"RestartPolicy": {"Name": name, "MaximumRetryCount": attempts}} if name else {}
