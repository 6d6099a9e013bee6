"""Reads a `Project` message, and refuses one that no host could run."""

import graphlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.struct_pb2 import ListValue, Struct

from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet.common.v1.user_pb2 import User
from gpufleet_docker import images, user_settings
from gpufleet_docker.engine import Json, Version
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, quoted
from gpufleet_shim.runtimes.docker import inline_files, labels, limits

NAMESPACE_MODES = ("NetworkMode", "IpcMode", "PidMode")
_PROJECT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,127}")
_NAME = re.compile(r"[a-zA-Z0-9_][a-zA-Z0-9_.-]{0,254}")
# Docker's rule for a container, and for a volume of its own driver.
_DOCKER_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]+")
BUILT_IN_NETWORKS = ("bridge", "default", "host", "none")
_MAX_CONTAINERS = 1000
# The types of the settings that the shim reads. The engine checks the others.
_SHAPE: Json = {
    "Env": [str],
    "Labels": {},
    "Volumes": {},
    "NetworkingConfig": {"EndpointsConfig": {}},
    "HostConfig": {
        **dict.fromkeys(NAMESPACE_MODES, str),
        **{name: str if name.startswith("Cpuset") else int for name in limits.NAMES},
        **{name: [str] for name in ("Binds", "CapAdd", "GroupAdd", "DeviceCgroupRules", "VolumesFrom")},
        "PortBindings": {},
        "Tmpfs": {},
        "Mounts": [{"Target": str, "Source": str, "VolumeOptions": {}}],
        "Devices": [{"PathOnHost": str, "PathInContainer": str}],
        "DeviceRequests": [{"Driver": str, "Count": int, "DeviceIDs": [str]}],
    },
}
# An older engine would ignore these in silence: the API version that brought each, and its Docker.
_NEWER_SETTINGS = {
    "HostConfig.Annotations": ((1, 43), "24"),
    "Healthcheck.StartInterval": ((1, 44), "25"),
    "BindOptions.ReadOnlyNonRecursive": ((1, 44), "25"),
    "BindOptions.ReadOnlyForceRecursive": ((1, 44), "25"),
    "VolumeOptions.Subpath": ((1, 45), "26"),
    ".GwPriority": ((1, 48), "28"),
    "com.docker.network.endpoint.ifname": ((1, 49), "28.1"),
}


def check_name(project: str) -> None:
    if not _PROJECT_NAME.fullmatch(project):
        raise InvalidArgumentError(
            f"{quoted(project)} is no project name. Use lower-case letters, digits, dashes and underscores."
        )


def check(project: Project, user: User) -> None:
    """A user without a name stands for an admin."""
    check_name(project.name)
    if user.name:
        user_settings.check(project, user)
    if sum(len(service.replicas) for service in project.services) > _MAX_CONTAINERS:
        raise InvalidArgumentError(f"A project has at most {_MAX_CONTAINERS} containers on one host.")
    _check_names("service", (service.name for service in project.services))
    _check_names("network", (network.name for network in project.networks))
    _check_names("volume", (volume.name for volume in project.volumes))
    _check_names(
        "container",
        (
            container_name(project, service, replica)
            for service in project.services
            for replica in service.replicas
        ),
    )
    for service in project.services:
        _check_service(service)
    _check_docker_takes_names(project)
    depths(project)


def check_engine_knows(project: Project, version: Version) -> None:
    for service in project.services:
        for path in _paths(plain(service.engine_config)):
            for ending, (needed, docker) in _NEWER_SETTINGS.items():
                if version < needed and path.endswith(ending):
                    raise FailedPreconditionError(
                        f"In {service.name}, {ending.lstrip('.')} needs Docker {docker} or newer, and this "
                        "host's engine would ignore it. Leave it out, or use a host that has that."
                    )


def container_name(project: Project, service: Service, replica: int) -> str:
    return service.container_name or f"{project.name}-{service.name}-{replica}"


def config_of(service: Service) -> Json:
    config: Json = plain(service.engine_config)
    config["HostConfig"] = config.get("HostConfig") or {}
    return config


def ports(host_config: Json) -> set[str]:
    """The host's ports that a container publishes on."""
    bindings = (host_config.get("PortBindings") or {}).values()
    return {entry["HostPort"] for group in bindings for entry in group or () if entry.get("HostPort")}


def named_volumes(host_config: Json) -> set[str]:
    sources = {bind.partition(":")[0] for bind in host_config.get("Binds") or () if ":" in bind}
    mounts = host_config.get("Mounts") or ()
    sources |= {mount.get("Source") or "" for mount in mounts if mount.get("Type") == "volume"}
    return {source for source in sources if source and not source.startswith("/")}


def networks(config: Json) -> set[str]:
    """Those that a container joins, besides Docker's own."""
    endpoints = (config.get("NetworkingConfig") or {}).get("EndpointsConfig") or {}
    names = {config["HostConfig"].get("NetworkMode") or "", *endpoints}
    return {name for name in names if name and ":" not in name and name not in BUILT_IN_NETWORKS}


def has_restart_policy(host_config: Json) -> bool:
    return (host_config.get("RestartPolicy") or {}).get("Name") not in (None, "", "no")


def remove_on_exit(service: Service, *, is_wanted: bool) -> None:
    """Has the engine remove the service's containers, which it does even if the shim is gone by then."""
    service.engine_config.update({"HostConfig": config_of(service)["HostConfig"] | {"AutoRemove": is_wanted}})


def plain(value: Any) -> Any:
    """A Struct has only floats, and the engine takes no `1.0` for a whole number."""
    if isinstance(value, Struct):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, ListValue):
        return [plain(item) for item in value.items()]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def joined_services(config: Json) -> dict[str, str]:
    """For each namespace that is another service's, that service."""
    modes = {key: config["HostConfig"].get(key) or "" for key in NAMESPACE_MODES}
    return {key: mode.removeprefix("service:") for key, mode in modes.items() if mode.startswith("service:")}


def volume_sources(config: Json) -> dict[str, str]:
    """The services whose volumes it has, each with its mode, such as `ro`, if it has one."""
    entries = (
        entry for entry in config["HostConfig"].get("VolumesFrom") or () if entry.startswith("service:")
    )
    return {name: mode for _, name, mode, *_ in (f"{entry}:".split(":") for entry in entries)}


def depths(project: Project) -> dict[str, int]:
    """For each service that has containers here, how many must start before it, one after another."""
    services = {service.name: service for service in project.services if service.replicas}
    before: dict[str, set[str]] = {}
    for name, service in services.items():
        needed = {dependency.service for dependency in service.dependencies if not dependency.optional}
        config = config_of(service)
        needed.update(joined_services(config).values(), volume_sources(config))
        if absent := needed - services.keys():
            raise InvalidArgumentError(f"{name} depends on {quoted(min(absent))}, which is not on this host.")
        before[name] = needed | {
            dependency.service for dependency in service.dependencies if dependency.service in services
        }
    found: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(before).static_order():
            found[name] = max((found[earlier] + 1 for earlier in before[name]), default=0)
    except graphlib.CycleError as error:
        raise InvalidArgumentError(f"Services wait for each other: {', '.join(error.args[1])}.") from None
    return found


def _check_names(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if not _NAME.fullmatch(name) or name.endswith(labels.REPLACEMENT_SUFFIX):
            raise InvalidArgumentError(f"{quoted(name)} is no name for a {kind}.")
        if count > 1:
            raise InvalidArgumentError(f"More than one {kind} is named {name}.")


def _check_docker_takes_names(project: Project) -> None:
    for service in project.services:
        for replica in service.replicas:
            _check_docker_name("container", container_name(project, service, replica))
        for volume in _local_volumes(project, config_of(service)["HostConfig"]):
            _check_docker_name("volume", volume)
    for wanted in project.volumes:
        if not wanted.external and plain(wanted.engine_config).get("Driver") in (None, "", "local"):
            _check_docker_name("volume", wanted.name)
    for network in project.networks:
        if not network.external and network.name in BUILT_IN_NETWORKS:
            raise InvalidArgumentError(
                f"Docker keeps the network name {quoted(network.name)} for itself. Choose another name."
            )


def _local_volumes(project: Project, host_config: Json) -> set[str]:
    """The named volumes that Docker's own driver is to make for a container, as the project lists none."""
    mounts = host_config.get("Mounts") or ()
    of_others = {one.get("Source") for one in mounts if (one.get("VolumeOptions") or {}).get("DriverConfig")}
    named = named_volumes(host_config) - of_others
    return set() if host_config.get("VolumeDriver") else named - {volume.name for volume in project.volumes}


def _check_docker_name(kind: str, name: str) -> None:
    if not _DOCKER_NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"Docker takes no {kind} named {quoted(name)}. Use at least two characters: a letter or a digit, "
            "and then letters, digits, dots, dashes or underscores."
        )


def _check_service(service: Service) -> None:
    if not images.is_valid(service.image):
        raise InvalidArgumentError(f"In {service.name}, {quoted(service.image)} is no image name.")
    config = plain(service.engine_config)
    _check_shape(config, _SHAPE, service.name)
    host_config = config.get("HostConfig") or {}
    for bindings in (host_config.get("PortBindings") or {}).values():
        _check_shape(bindings or [], [{"HostIp": str, "HostPort": str}], f"{service.name}.PortBindings")
    for entry in host_config.get("VolumesFrom") or ():
        if not re.fullmatch(r"service:[^:]+(:r[ow])?|(?!service:).+", entry):
            raise InvalidArgumentError(f"In {service.name}, {quoted(entry)} is not service:NAME[:ro].")
    inline_files.check(service, host_config)
    # The engine's own message would quote the value.
    if any(variable[:1] in ("", "=") or "\0" in variable for variable in config.get("Env") or ()):
        raise InvalidArgumentError(f"In {service.name}, a variable has no name, or holds a null character.")
    for label in config.get("Labels") or ():
        if label.startswith(labels.PREFIX):
            raise InvalidArgumentError(f"In {service.name}, the label {quoted(label)} is gpufleet's to set.")


def _check_shape(value: Any, shape: Any, path: str) -> None:
    expected: Any = shape if isinstance(shape, type) else type(shape)
    if not isinstance(value, expected):
        raise InvalidArgumentError(f"{path} has the wrong type for Docker.")
    if isinstance(shape, list):
        for item in value:
            _check_shape(item, shape[0], path)
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            if value.get(key) is not None:
                _check_shape(value[key], inner, f"{path}.{key}")


def _paths(value: Any, path: str = "") -> Iterator[str]:
    """Of the settings that have a value."""
    if value:
        yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, path)
