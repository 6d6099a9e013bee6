"""What gpufleet writes on the things that it makes, and reads back from them."""

import contextlib
import dataclasses
import json
import re
from dataclasses import dataclass, field

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.container_pb2 import Container
from gpufleet_accelerators import cdi
from gpufleet_docker.engine import Json
from gpufleet_shim.devices import keys
from gpufleet_shim.runtimes.docker import limits

PREFIX = "gpufleet."
SHIM = "gpufleet.shim"
PROJECT = "gpufleet.project"
SERVICE = "gpufleet.service"
RECORD = "gpufleet.record"
DIGEST = "gpufleet.digest"
ANONYMOUS_VOLUME = re.compile(r"[0-9a-f]{64}")
# Ends a new container's name until the one that it replaces is gone.
REPLACEMENT_SUFFIX = ".gpufleet-new"


@dataclass(frozen=True)
class Record:
    """How a container was made."""

    project: str
    service: str
    replica: int
    name: str
    image: str
    owner: str = ""
    # For each claim, the keys of its accelerators. The name is that of the stored field.
    shares: list[list[str]] = field(default_factory=list)
    # Their own device nodes, as they were numbered then.
    nodes: list[str] = field(default_factory=list)
    # Of each setting.
    digests: dict[str, str] = field(default_factory=dict)
    # The ids of the containers whose namespaces it shares.
    joined: list[str] = field(default_factory=list)
    # Anonymous volumes that it took over, which the engine now takes for named ones.
    inherited: list[str] = field(default_factory=list)
    # How many services must start before it, one after another.
    depth: int = 0
    # For `gpufleet run`, the digest of the request.
    run: str = ""

    def labels(self, shim_id: str) -> dict[str, str]:
        whole = json.dumps(dataclasses.asdict(self), separators=(",", ":"))
        return {SHIM: shim_id, PROJECT: self.project, SERVICE: self.service, RECORD: whole}

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for of_claim in self.shares for key in of_claim))

    def accelerators(self, present: list[Accelerator]) -> list[Accelerator]:
        return [each for key in self.keys if (each := keys.find(key, present))]

    def message(self, present: list[Accelerator]) -> Container:
        found = {key: keys.find(key, present) for key in self.keys}
        return Container(
            name=self.name,
            project=self.project,
            service=self.service,
            replica=self.replica,
            image=self.image,
            owner=self.owner,
            accelerator_ids=[each.id if each else keys.last_id(key) for key, each in found.items()],
        )


class ManagedContainer:
    """One of this shim's containers, as last inspected. Its environment is not kept."""

    def __init__(self, record: Record, inspected: Json) -> None:
        state, host_config = inspected["State"], inspected["HostConfig"]
        self.record = record
        self.id: str = inspected["Id"]
        self.name: str = inspected["Name"].removeprefix("/")
        self.image_id: str = inspected["Image"]
        self.created: str = inspected["Created"]
        self.state: str = state["Status"]
        self.is_running: bool = state["Running"]
        self.exit_code: int = state["ExitCode"]
        self.started: str = state.get("StartedAt") or ""
        # Why its last start failed.
        self.error: str = state.get("Error") or ""
        self.uses_cdi = any(
            name.startswith(f"{cdi.KIND}=")
            for request in host_config.get("DeviceRequests") or ()
            for name in request.get("DeviceIDs") or ()
        )
        self.health: str | None = (state.get("Health") or {}).get("Status")
        self.restarts: int = inspected["RestartCount"]
        self.restart_policy: Json = host_config.get("RestartPolicy") or {}
        self.limits = limits.of(host_config)
        self.ports = ports(host_config)
        self.has_tty: bool = inspected["Config"]["Tty"]
        self.networks = list(inspected["NetworkSettings"].get("Networks") or ())
        self.volumes: dict[str, str] = {
            each["Destination"]: each["Name"]
            for each in inspected["Mounts"] or ()
            if each["Type"] == "volume"
        }

    @property
    def holds_gpus(self) -> bool:
        """A container that was stopped by hand looks like one that Docker stopped as it shut down."""
        policy, most = self.restart_policy.get("Name"), self.restart_policy.get("MaximumRetryCount")
        retries = policy == "on-failure" and self.exit_code != 0 and (not most or self.restarts < most)
        return self.is_running or retries or policy in ("always", "unless-stopped")

    @property
    def is_down(self) -> bool:
        """It has exited, though its restart policy would have it run."""
        return self.state == "exited" and self.holds_gpus

    def strays(self, present: list[Accelerator]) -> list[Accelerator]:
        """The accelerators of others that its device nodes lead to, since they were renumbered."""
        own, nodes = self.record.accelerators(present), set(self.record.nodes)
        return [each for each in present if nodes.intersection(each.device_nodes) and each not in own]

    def message(self, present: list[Accelerator]) -> Container:
        message = self.record.message(present)
        exit_code = self.exit_code if self.state in ("exited", "dead") else None
        health = self.health if self.is_running else None
        message.MergeFrom(
            Container(id=self.id, name=self.name, state=self.state, health=health, exit_code=exit_code)
        )
        with contextlib.suppress(ValueError):
            message.create_time.FromJsonString(self.created)
        return message


def ports(host_config: Json) -> set[str]:
    """The host's ports that a container publishes on."""
    bindings = (host_config.get("PortBindings") or {}).values()
    return {each["HostPort"] for group in bindings for each in group or () if each.get("HostPort")}


def record_of(name: str, labels: dict[str, str]) -> Record | None:
    """Reads the record of a container that some shim made.

    The name must match too, because `docker commit` hands labels on to other people's containers.
    """
    try:
        written = json.loads(labels[RECORD])
        record = Record(**{each.name: written[each.name] for each in _FIELDS if each.name in written})
    except (KeyError, TypeError, ValueError):
        return None
    return record if name.removesuffix(REPLACEMENT_SUFFIX) == record.name else None


_FIELDS = dataclasses.fields(Record)
