"""Converts the flags of `gpufleet run` to a service."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gpufleet.common.v1 import project_pb2
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import GpuClaim, Service
from gpufleet_rpc.errors import GpufleetError


class Argument(click.ParamType[str]):
    """A parameter of any UTF-8 text, including line breaks.

    Errors never quote it, since it may be a secret.
    """

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value != value.encode(errors="replace").decode():
            self.fail("It is not UTF-8.", param, ctx)
        return value


def service_of(name: str, flags: dict[str, Any]) -> Service:
    service = Service(
        name=name,
        container_name=name,
        image=flags["image"],
        replicas=[1],
        machines=filter(None, [flags["host"]]),
        pull_policy=getattr(project_pb2, f"PULL_POLICY_{flags['pull'].upper()}"),
    )
    if flags["gpu"] or flags["gpu_id"]:
        is_all = flags["gpu"] == "all"
        request = GpuRequest(spec="" if is_all else flags["gpu"], all=is_all, accelerator_ids=flags["gpu_id"])
        service.gpus.append(GpuClaim(request=request, capabilities=["gpu"]))
    exposed, published = _ports(flags["publish"]) if flags["publish"] else ({}, {})
    host_config = {
        "Binds": [_bind(volume, service) for volume in flags["volume"]],
        "PortBindings": published,
        "ShmSize": flags["shm_size"] and _size(flags["shm_size"]),
        "IpcMode": flags["ipc"],
        "NetworkMode": flags["network"],
        "PidMode": flags["pid"],
        "Privileged": flags["privileged"],
        "CapAdd": list(flags["cap_add"]),
        "Devices": list(map(_device, flags["device"])),
        "GroupAdd": list(flags["group_add"]),
        "SecurityOpt": list(flags["security_opt"]),
    }
    config = {
        "Cmd": list(flags["command"]),
        "Entrypoint": flags["entrypoint"] is not None and [flags["entrypoint"]],
        "Env": [line for variable in flags["env"] if (line := _variable(variable))],
        "WorkingDir": flags["workdir"],
        "User": flags["user"],
        "ExposedPorts": exposed,
        "HostConfig": {key: value for key, value in host_config.items() if value},
    }
    service.engine_config.update({key: value for key, value in config.items() if value})
    return service


def _variable(given: str) -> str | None:
    name, has_value, _ = given.partition("=")
    if not name:
        raise click.BadParameter("Write NAME=VALUE, or NAME to pass yours on.", param_hint="-e")
    if has_value or name not in os.environ:
        return given if has_value else None
    return Argument().convert(f"{name}={os.environ[name]}", None, None)


def _bind(given: str, service: Service) -> str:
    source, _, rest = given.partition(":")
    if not source or not rest.startswith("/"):
        raise click.BadParameter("Write SOURCE:TARGET, such as /srv/data:/data:ro.", param_hint="-v")
    if source.startswith("/") or not (source.startswith(".") or "/" in source):
        return given
    service.relative_binds.append(source)
    return f"{Path(source).resolve()}:{rest}"


def _device(given: str) -> Any:
    from gpufleet_compose.devices import mapping_of

    return _as_in_compose("--device", given, mapping_of)


def _ports(given: tuple[str, ...]) -> Any:
    from gpufleet_compose.ports import ports

    return _as_in_compose("-p", list(given), lambda node: ports({"ports": node}))


def _size(given: str) -> Any:
    from gpufleet_compose.units import size

    return _as_in_compose("--shm-size", given, size)


def _as_in_compose(flag: str, given: str | list[str], read: Callable[[Any], Any]) -> Any:
    from gpufleet_documents import Node, Place

    place = Place(Path(flag), 1, 1)

    def node(value: str | list[str]) -> Node:
        return Node(value, place, value) if isinstance(value, str) else Node(list(map(node, value)), place)

    try:
        return read(node(given))
    except GpufleetError as error:
        raise click.BadParameter(str(error).removeprefix(f"{place}: "), param_hint=flag) from None
