"""Turns what the engine tells of a container into its name and a `ManagedContainer`."""

from gpufleet_accelerators import cdi
from gpufleet_docker.engine import Json
from gpufleet_shim.runtimes.containers import ManagedContainer, Record
from gpufleet_shim.runtimes.docker import engine_config, limits, publishing


def listed_name(entry: Json) -> str:
    # A link gives a container further names, each beneath another's.
    paths: list[str] = entry.get("Names") or ["/"]
    return min(paths, key=lambda path: path.count("/"))[1:]


def managed_container(record: Record, inspected: Json) -> ManagedContainer:
    state, host_config = inspected["State"], inspected["HostConfig"]
    policy: Json = host_config.get("RestartPolicy") or {}
    exit_code = _exit_code(state)
    return ManagedContainer(
        record=record,
        id=inspected["Id"],
        name=inspected["Name"].removeprefix("/"),
        image_id=inspected["Image"],
        created=inspected["Created"],
        started=state.get("StartedAt") or "",
        finished=state.get("FinishedAt") or "",
        state=state["Status"],
        is_running=state["Running"],
        exit_code=exit_code,
        is_oom_killed=bool(state.get("OOMKilled")),
        error=state.get("Error") or "",
        health=(state.get("Health") or {}).get("Status"),
        restarts=inspected["RestartCount"],
        holds_gpus=state["Running"] or _would_restart(policy, exit_code, inspected["RestartCount"]),
        has_restart_policy=engine_config.has_restart_policy(host_config),
        restart_policy={"RestartPolicy": policy},
        limits=limits.of(host_config),
        uses_cdi=any(
            name.startswith(f"{cdi.KIND}=")
            for request in host_config.get("DeviceRequests") or ()
            for name in request.get("DeviceIDs") or ()
        ),
        has_tty=inspected["Config"]["Tty"],
        ports=engine_config.ports(host_config),
        published=publishing.of_inspected(inspected),
        networks=list(inspected["NetworkSettings"].get("Networks") or ()),
        has_volumes=any(mount["Type"] in ("volume", "bind") for mount in inspected["Mounts"] or ()),
        volumes={
            mount["Destination"]: mount["Name"]
            for mount in inspected["Mounts"] or ()
            if mount["Type"] == "volume"
        },
        binds={
            mount["Destination"]: mount["Source"]
            for mount in inspected["Mounts"] or ()
            if mount["Type"] == "bind"
        },
    )


def _exit_code(state: Json) -> int:
    """After a power cut Docker gives 255. Podman gives 0, and no time for the container's end."""
    started, finished = ((state.get(key) or "")[:4] for key in ("StartedAt", "FinishedAt"))
    return 255 if state["Status"] == "exited" and finished == "0001" != started else int(state["ExitCode"])


def _would_restart(policy: Json, exit_code: int, restarts: int) -> bool:
    """A container that was stopped by hand looks like one that Docker stopped as it shut down."""
    name, most = policy.get("Name"), policy.get("MaximumRetryCount")
    retries = name == "on-failure" and exit_code != 0 and (not most or restarts < most)
    return retries or name in ("always", "unless-stopped")
