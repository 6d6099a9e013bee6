"""Reads a service's resource limits, replicas and restart policy, set directly or under `deploy`."""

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
    key_place,
    matching,
    one_of,
    required,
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
    given = fields(node, ("soft", "hard")) if isinstance(node.value, dict) else {"soft": node, "hard": node}
    return {"Name": name} | {
        key.title(): _OR_UNLIMITED(required(given, key, node)) for key in ("soft", "hard")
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
    "mem_swappiness": ("MemorySwappiness", integer(0, 100)),
    "oom_kill_disable": ("OomKillDisable", flag),
    "oom_score_adj": ("OomScoreAdj", integer(-1000, 1000)),
    "pids_limit": ("PidsLimit", _OR_UNLIMITED),
    "shm_size": ("ShmSize", units.size),
    "ulimits": ("Ulimits", ulimits),
}
_LIMIT_TWINS = {"cpus": "cpus", "memory": "mem_limit", "pids": "pids_limit"}
_SWARM = "It is for Docker Swarm. Remove it."
_REFUSED = {
    **dict.fromkeys(("endpoint_mode", "rollback_config", "update_config"), _SWARM),
    "labels": "Put `labels` in the service itself.",
    "placement": "Name hosts with `x-machines`, or a kind of GPU with `x-gpu`.",
    "generic_resources": "Ask for GPUs with `gpus` or `x-gpu`.",
}
_RESTART = matching(
    r"|no|always|unless-stopped|on-failure(:[0-9]{1,9})?", "no, always, unless-stopped or on-failure[:TIMES]"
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
    given = fields(service.get("deploy"), ("mode", "replicas", "resources", "restart_policy"), _REFUSED)
    resources = fields(given.get("resources"), ("limits", "reservations"))
    limits = fields(resources.get("limits"), _LIMIT_TWINS)
    reservations = fields(resources.get("reservations"), ("cpus", "memory", "devices"), _REFUSED)
    policy = fields(given.get("restart_policy"), ("condition", "max_attempts", "delay", "window"))
    if "mode" in given:
        one_of("replicated")(given["mode"])
    for node in filter(None, (reservations.get("cpus"), policy.get("delay"), policy.get("window"))):
        context.warn(key_place(node), "Only Docker Swarm reads this key, so it does nothing.")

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
    return Deploy(config | _restart(service, policy), replicas, reservations.get("devices"))


def _restart(service: Fields, policy: Fields) -> Json:
    name, _, times = (_RESTART(service["restart"]) if "restart" in service else "").partition(":")
    attempts = int(times or 0)
    if policy:
        name = choice(_CONDITIONS)(policy["condition"]) if "condition" in policy else ""
        attempts = integer()(policy["max_attempts"]) if "max_attempts" in policy else 0
        if attempts and name != "on-failure":
            raise policy["max_attempts"].place.error("`max_attempts` needs `condition: on-failure`.")
    return {"RestartPolicy": {"Name": name, "MaximumRetryCount": attempts}} if name else {}
