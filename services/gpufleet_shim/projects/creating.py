"""Makes the container that a plan describes."""

import dataclasses
import re
from collections.abc import Iterable

from gpufleet_docker.engine import Json
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.projects.plan import Change, Plan
from gpufleet_shim.runtimes.docker import access, engine_config
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.labels import ANONYMOUS_VOLUME, REPLACEMENT_SUFFIX, ManagedContainer

_WITHOUT_ALIASES = ("", "default", "bridge", "host", "none")
_NO_TOOLKIT = re.compile(
    r"could not select device driver|unresolvable CDI|no known GPU vendor|nvidia-container-|NVIDIA Container"
)
# A hook that fails, or a file of the driver that cannot be mounted.
_NOT_INJECTED = re.compile(r"(?i)hook|\bCDI\b|nvidia|libnv|cuda|/wsl/")
_NO_PROGRAM = "/dev/null/nothing"
# With other capabilities, the request itself may be at fault.
_NO_NVIDIA_DRIVER = 'could not select device driver "nvidia" with capabilities: [[gpu]]'


async def create(host: Host, plan: Plan, change: Change, image: Json) -> list[str]:
    """Fills in `change.id`, and returns the engine's warnings."""
    body, engine = change.body, host.engine
    joined = {mode: plan.of(name)[0].id for mode, name in engine_config.joined_services(body).items()}
    body["HostConfig"] |= {mode: f"container:{container}" for mode, container in joined.items()}
    inherited = _inherit_volumes(body, image, change.old) if change.old else []
    record = dataclasses.replace(change.record, joined=list(joined.values()), inherited=inherited)
    body |= {
        "Image": record.image,
        "Labels": (body.get("Labels") or {}) | record.labels(host.shim_ids.current),
    }
    # Before API 1.44 a container is made with one network, and joins the others afterwards.
    endpoints = list(_endpoints(change).items())
    body["NetworkingConfig"] = {"EndpointsConfig": dict(endpoints[:1])}
    is_taken = any(each.name == record.name for each in plan.outgoing if each not in plan.leftovers)
    name = record.name + (REPLACEMENT_SUFFIX if is_taken else "")
    made = await engine.call("POST", "/containers/create", body, name=name, platform=change.service.platform)
    change.id = made["Id"]
    for network, endpoint in endpoints[1:]:
        joining = {"Container": change.id, "EndpointConfig": endpoint}
        await engine.call("POST", f"/networks/{network}/connect", joining)
    access.check_recorded(body, await engine.call("GET", f"/containers/{change.id}/json"))
    return made.get("Warnings") or []


async def try_toolkit(host: Host, changes: Iterable[Change]) -> None:
    """Tries each way in which these containers get GPUs. The engine looks at the toolkit only at a start."""
    ways: dict[tuple[str, ...], Change] = {}
    for change in changes:
        host_config = change.body["HostConfig"]
        runtime = host_config.get("Runtime") or ""
        drivers = [each.get("Driver") or "" for each in host_config.get("DeviceRequests") or ()]
        if drivers or runtime.startswith("nvidia"):
            ways.setdefault((runtime, *drivers), change)
    for change in ways.values():
        await _trial(host, change)


async def _trial(host: Host, change: Change) -> None:
    """Its start fails either way, and runs nothing."""
    record = dataclasses.replace(change.record, name=f"{change.id[:12]}-trial", shares=[], nodes=[])
    settings = {key: change.body["HostConfig"].get(key) for key in ("DeviceRequests", "Runtime")}
    body = {
        "Image": record.image,
        "Entrypoint": [_NO_PROGRAM],
        "Env": [each for each in change.body["Env"] if each.startswith("NVIDIA_")],
        "Labels": record.labels(host.shim_ids.current),
        "HostConfig": {"NetworkMode": "none"} | settings,
    }
    made = await host.engine.call("POST", "/containers/create", body, name=record.name)
    try:
        await host.engine.start(made["Id"])
    except EngineRefusalError as error:
        is_toolkits = _NO_TOOLKIT.search(error.reason) or _NOT_INJECTED.search(error.reason)
        if is_toolkits and _NO_PROGRAM not in error.reason:
            raise cannot_start(host, change, error) from None
    await host.engine.remove(made["Id"], volumes=True)


def cannot_start(host: Host, change: Change, error: EngineRefusalError) -> FailedPreconditionError:
    host.lacks_nvidia_toolkit |= _NO_NVIDIA_DRIVER in error.reason
    # The newest engines try the spec first, even when they are asked for the hook.
    if _NO_TOOLKIT.search(error.reason) or (change.stale_spec and _NOT_INJECTED.search(error.reason)):
        return access.no_toolkit(change.record.name, str(error), change.stale_spec)
    return FailedPreconditionError(f"{change.record.name} cannot start. {error}")


def _endpoints(change: Change) -> dict[str, Json]:
    """The container's networks, its main one first, with the names that it is found by."""
    host_config = change.body["HostConfig"]
    given: Json = (change.body.get("NetworkingConfig") or {}).get("EndpointsConfig") or {}
    if given and not host_config.get("NetworkMode"):
        host_config["NetworkMode"] = min(given)
    main = host_config.get("NetworkMode") or ""
    names = [*([] if main in _WITHOUT_ALIASES or ":" in main else [main]), *sorted(given)]
    endpoints = {name: dict(given.get(name) or {}) for name in names}
    for name, endpoint in endpoints.items():
        if name not in _WITHOUT_ALIASES:
            aliases = [change.record.name, change.service.name, *(endpoint.get("Aliases") or ())]
            endpoint["Aliases"] = list(dict.fromkeys(aliases))
    return endpoints


def _inherit_volumes(body: Json, image: Json, old: ManagedContainer) -> list[str]:
    """Hands the old container's anonymous volumes to the new one, and returns their names."""
    host_config = body["HostConfig"]
    mounts: list[Json] = host_config.get("Mounts") or []
    anonymous = {path: name for path, name in old.volumes.items() if ANONYMOUS_VOLUME.fullmatch(name)}
    declared = [*(body.get("Volumes") or ()), *((image.get("Config") or {}).get("Volumes") or ())]
    uncovered = {path.rstrip("/") for path in declared} - set(access.mount_targets(host_config))
    mounts += [{"Type": "volume", "Target": path} for path in sorted(uncovered & anonymous.keys())]
    inherited = []
    for mount in mounts:
        name = anonymous.get(mount.get("Target", "").rstrip("/"))
        if name and mount.get("Type") == "volume" and not mount.get("Source"):
            mount["Source"] = name
            inherited.append(name)
    if inherited:
        host_config["Mounts"] = mounts
    return inherited
