"""Converts one service of the merged document to a `Service`."""

from collections.abc import Collection
from dataclasses import dataclass

from gpufleet.common.v1 import project_pb2
from gpufleet.common.v1.project_pb2 import GpuClaim, Service
from gpufleet_compose import container, gpus, limits
from gpufleet_compose.claims import claims
from gpufleet_compose.context import Context
from gpufleet_compose.dependencies import dependencies
from gpufleet_compose.devices import devices
from gpufleet_compose.environment import environment
from gpufleet_compose.mounts import Mounts
from gpufleet_compose.networking import attachments
from gpufleet_compose.ports import ports
from gpufleet_compose.resources import ENGINE_NAME, Resources
from gpufleet_compose.values import (
    Fields,
    Json,
    Table,
    choice,
    entries,
    fields,
    items,
    key_place,
    matching,
    required,
    struct,
    translate,
)
from gpufleet_documents import Node, suggestion
from gpufleet_rpc.errors import quoted


def _machines(node: Node) -> list[str]:
    names = []
    for item in items(node) if isinstance(node.value, list) else [node]:
        found = [name.strip() for name in item.value.split(",")] if isinstance(item.value, str) else [""]
        if not all(found):
            raise item.expected("names of hosts, as in [gpu-1, gpu-2]")
        names += found
    return list(dict.fromkeys(names))


_PULL_POLICIES = {
    "always": project_pb2.PULL_POLICY_ALWAYS,
    "never": project_pb2.PULL_POLICY_NEVER,
    "missing": project_pb2.PULL_POLICY_MISSING,
    "if_not_present": project_pb2.PULL_POLICY_MISSING,
}
_IMAGE = r"[\w\[][\w.:/@\[\]-]{0,500}(?<![:/@])"
_MESSAGE: Table = {
    "image": ("image", matching(_IMAGE, "an image such as vllm/vllm-openai:latest")),
    "container_name": ("container_name", ENGINE_NAME),
    "platform": ("platform", matching(r"[\w./-]*", "a platform such as linux/amd64")),
    "pull_policy": ("pull_policy", choice(_PULL_POLICIES)),
    "x-machines": ("machines", _machines),
}
KEYS = (
    *_MESSAGE,
    *container.CONFIG,
    *container.HOST_CONFIG,
    *limits.LIMITS,
    *("configs", "depends_on", "deploy", "devices", "env_file", "environment", "expose", "extends", "gpus"),
    *("network_mode", "networks", "ports", "profiles", "restart", "scale", "secrets", "security_opt"),
    *("volumes", "x-gpu"),
)
REFUSED = {
    "build": "Build the image and push it to a registry, name it with `image`, and remove `build`.",
    "links": "Services find each other by name. Use `depends_on`, and `aliases` under `networks`.",
    "external_links": "Join that container's network, declared with `external: true`.",
    "volumes_from": "Mount the same named volume in both services.",
    "label_file": "Write them under `labels`.",
    **dict.fromkeys(
        ("post_start", "pre_start", "pre_stop"), "Do it in the entrypoint, or in a service of its own."
    ),
    **dict.fromkeys(("models", "provider"), "Run the model's server as a service, with `image`."),
    **dict.fromkeys(("cpu_count", "cpu_percent"), "It is for Windows. Use `cpus`."),
    **dict.fromkeys(("credential_spec", "isolation"), "It is for Windows. Remove it."),
    **dict.fromkeys(("attach", "blkio_config", "develop", "mac_address", "use_api_socket"), "Remove it."),
}


@dataclass(frozen=True)
class ServiceReader:
    """Reads each service of a project against its top-level networks, volumes and other sections."""

    context: Context
    top_level: Fields
    enabled: Collection[str]
    networks: Resources
    volumes: Resources

    def read(self, name: str, node: Node) -> Service:
        given = fields(node, KEYS, REFUSED)
        required(given, "image", node)
        self._warn_of_extensions(node)
        deploy = limits.deploy(given, self.context)
        if "container_name" in given and deploy.replicas > 1:
            raise given["container_name"].place.error("Replicas cannot share a `container_name`. Remove it.")
        mounts = Mounts(self.context, self.volumes, self.top_level)
        mounts.add(given)
        variables = environment(given, self.context)
        gpu_claims, other_devices = self._accelerators(given, deploy.devices, variables)
        body = self._body(name, given, variables)
        body["HostConfig"] |= deploy.host_config | _filled(
            {"Binds": mounts.binds, "Mounts": mounts.mounts} | other_devices
        )
        return Service(
            name=name,
            engine_config=struct(body),
            gpus=gpu_claims,
            replicas=range(1, deploy.replicas + 1),
            dependencies=dependencies(given, entries(self.top_level["services"]), self.enabled),
            relative_binds=dict.fromkeys(mounts.relative),
            **translate(given, _MESSAGE),
        )

    def _accelerators(
        self, given: Fields, reservations: Node | None, variables: dict[str, str | None]
    ) -> tuple[list[GpuClaim], Json]:
        found = devices(given.get("devices"), self.context)
        wishes = gpus.requested(given.get("gpus"), reservations) + found.wishes
        wishes = found.completed(gpus.with_runtime(wishes, given, variables, self.context))
        return claims(wishes, given.get("x-gpu")), found.host_config()

    def _body(self, name: str, given: Fields, variables: dict[str, str | None]) -> Json:
        mode, endpoints = attachments(name, given, self.networks)
        exposed, published = ports(given)
        if published and mode == "host":
            self.context.warn(key_place(given["ports"]), "With `network_mode: host`, `ports` does nothing.")
        host_config = translate(given, container.HOST_CONFIG)
        host_config |= container.security(given.get("security_opt"), self.context)
        if host_config.get("Runtime") in gpus.RUNTIME_NAMES:
            del host_config["Runtime"]
        lines = [key if value is None else f"{key}={value}" for key, value in sorted(variables.items())]
        rest = {
            "Env": lines,
            "ExposedPorts": exposed,
            "HostConfig": host_config | {"NetworkMode": mode, "PortBindings": published},
            "NetworkingConfig": _filled({"EndpointsConfig": endpoints}),
        }
        return (
            {"AttachStdout": True, "AttachStderr": True} | translate(given, container.CONFIG) | _filled(rest)
        )

    def _warn_of_extensions(self, node: Node, own: Collection[str] = ("x-gpu", "x-machines")) -> None:
        for key, child in entries(node).items():
            if key.startswith("x-") and key not in own:
                hint = suggestion(key, own)
                self.context.warn(
                    key_place(child), f"The extension {quoted(key)} does nothing here. {hint}".strip()
                )
            elif key in ("deploy", "resources", "reservations"):
                self._warn_of_extensions(child, ())


def _filled(values: Json) -> Json:
    return {name: value for name, value in values.items() if value}
