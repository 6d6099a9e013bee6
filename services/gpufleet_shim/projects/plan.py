"""Plans what must happen to each container for a project to be as described. It changes nothing."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet_drivers.platforms import NVIDIA
from gpufleet_offers.ownership import Maker
from gpufleet_rpc.errors import AlreadyExistsError, FailedPreconditionError
from gpufleet_shim.devices import keys
from gpufleet_shim.devices.allocator import check_as_planned
from gpufleet_shim.projects import claims, requirements
from gpufleet_shim.projects.claims import Claim
from gpufleet_shim.runtimes.containers import ManagedContainer, Record
from gpufleet_shim.runtimes.docker import engine_config, resources
from gpufleet_shim.runtimes.docker.access import Access, no_toolkit
from gpufleet_shim.runtimes.docker.creating import WantedContainer
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.host_paths import Account
from gpufleet_shim.runtimes.docker.pulling import Image
from gpufleet_shim.runtimes.docker.resources import Resource
from gpufleet_shim.runtimes.docker.spec import EngineInfo, Spec, words

_GPUS = "the device request"
_USER = "the owner or their account"


@dataclass(frozen=True)
class Part:
    """A project's part for this host, as a caller asks for it."""

    project: Project
    # The owner that an admin has named.
    label: str
    requester: Requester
    blocks: int
    # The accelerators that the inventory has planned for it. No digest includes them.
    planned_ids: frozenset[str]
    # As in `Record`.
    run: str = ""
    request_id: str = ""
    # As in `Record`.
    execution: str = ""

    @property
    def user(self) -> User | None:
        return self.requester.user if self.requester.user.name else None

    @property
    def owner(self) -> str:
        return self.requester.user.name or self.label


@dataclass
class Observed:
    """What the engine has."""

    info: EngineInfo
    containers: list[ManagedContainer]
    # Of containers that are not the project's, each with its record if it is this shim's.
    other_names: dict[str, Record | None]
    # By service. None is an image that is yet to be pulled.
    images: dict[str, Image | None]
    missing: list[Resource]
    # By service, for those that run as their user's account.
    accounts: dict[str, Account]


@dataclass
class Change(WantedContainer):
    """What is to be done for one of the project's containers, and why."""

    action: pb.Action.ValueType = pb.ACTION_CREATE
    reason: str = ""
    # It is stopped and started, because what it depends on is new.
    restarts: bool = False

    @property
    def service(self) -> Service:
        return self.spec.service

    @property
    def is_new(self) -> bool:
        return self.action in (pb.ACTION_CREATE, pb.ACTION_RECREATE)

    @property
    def starts(self) -> bool:
        return self.is_new or self.restarts or not (self.old and self.old.is_running)


@dataclass
class Plan:
    """All that a deploy will do on this host."""

    # In the order in which they start.
    changes: list[Change] = field(default_factory=list)
    removals: list[ManagedContainer] = field(default_factory=list)
    accelerators: list[Accelerator] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def of(self, service: str) -> list[Change]:
        return [change for change in self.changes if change.service.name == service]

    @property
    def leftovers(self) -> list[ManagedContainer]:
        """The removals that are a replica's second container, and have the name that its next one needs."""
        names = {
            change.record.name
            for change in self.changes
            if change.is_new and change.old and change.old.record.name == change.record.name
        }
        return [container for container in self.removals if container.record.name in names]

    @property
    def outgoing(self) -> list[ManagedContainer]:
        return [*self.removals, *(change.old for change in self.changes if change.old and change.is_new)]


def make(host: Host, part: Part, observed: Observed) -> Plan:
    return _Planner(host, part, observed).plan()


class _Planner:
    def __init__(self, host: Host, part: Part, observed: Observed) -> None:
        self._host, self._part, self._observed = host, part, observed
        self._present = host.allocator.accelerators
        self._depths = engine_config.depths(part.project)
        self._plan = Plan()

    def plan(self) -> Plan:
        project, plan = self._part.project, self._plan
        # A deploy whose journal was lost leaves a replica with two containers. The one that runs counts.
        ranked = sorted(self._observed.containers, key=lambda it: (it.is_running, it.name == it.record.name))
        existing = {(container.record.service, container.record.replica): container for container in ranked}
        services = sorted((service for service in project.services if service.replicas), key=self._depth)
        slots = [
            (service, replica, existing.get((service.name, replica)))
            for service in services
            for replica in sorted(service.replicas)
        ]
        rest = [
            container
            for container in self._observed.containers
            if all(container is not old for _, _, old in slots)
        ]
        untouched = [container for container in rest if container.record.service in project.disabled_services]
        self._check_one_maker(untouched)
        plan.removals = [container for container in rest if container not in untouched]
        kept = [gpu.id for container in untouched if container.holds_gpus for gpu in self._gpus_of(container)]
        claimed = [self._claims(service, old) for service, _, old in slots]
        every_claim = [claim for of_replica in claimed for claim in of_replica]
        claims.assign(
            self._host.allocator,
            every_claim,
            project.name,
            user_name=self._part.requester.user.name,
            blocks=self._part.blocks,
            planned=self._part.planned_ids,
            kept=kept,
        )
        plan.accelerators = [gpu for claim in every_claim for gpu in claim.accelerators]
        if user := self._part.user:
            held = self._host.allocator.held_for(user.name)
            check_as_planned([gpu.id for gpu in plan.accelerators], self._part.planned_ids, held)
        taken_names = self._observed.other_names | {one.name: one.record for one in untouched}
        for (service, replica, old), own in zip(slots, claimed, strict=True):
            change = self._change(service, replica, old, [claim.accelerators for claim in own])
            if change.record.name in taken_names:
                raise self._name_is_taken(change.record.name, taken_names[change.record.name])
            plan.changes.append(change)
        plan.notes = list(dict.fromkeys(plan.notes))
        return plan

    def _check_one_maker(self, untouched: list[ManagedContainer]) -> None:
        """A project has one hold, so a user's container in an admin's project would escape their limits."""
        for record in (container.record for container in untouched):
            if record.user != self._part.requester.user.name:
                raise FailedPreconditionError(
                    f"{record.name} belongs to {record.maker}, and would stay, as its "
                    f"profile is not enabled. Enable that, or run `gpufleet down {record.project}` first."
                )

    def _name_is_taken(self, name: str, other: Record | None) -> AlreadyExistsError:
        maker = other.maker if other else Maker("")
        if maker.user != self._part.requester.user.name:
            return AlreadyExistsError(
                f"The name {name} is taken by a container of {maker}. Choose another, with `deploy -p NAME`, "
                "`container_name` or `run --name NAME`."
            )
        return AlreadyExistsError(
            f"Another container on this host is named {name}. Remove it, or choose "
            "another name for the project or the container."
        )

    def _depth(self, service: Service) -> int:
        return self._depths[service.name]

    def _gpus_of(self, container: ManagedContainer) -> list[Accelerator]:
        return container.record.accelerators(self._present)

    def _claims(self, service: Service, old: ManagedContainer | None) -> list[Claim]:
        found = [Claim(claim.request) for claim in service.gpus]
        if old and old.record.digests.get(_GPUS) == self._claims_digest(service):
            for claim, held in zip(found, old.record.shares, strict=False):
                before = [gpu for key in held if (gpu := keys.find(key, self._present))]
                claim.before = before if len(before) == len(held) else []
        return [claim.for_nvidia() for claim in found] if self._keeps_to_nvidia(service, old) else found

    def _keeps_to_nvidia(self, service: Service, old: ManagedContainer | None) -> bool:
        """Whether a host with several vendors must give it NVIDIA's GPUs."""
        if {accelerator.vendor == NVIDIA for accelerator in self._present} != {True, False}:
            return False
        spec, image = Spec(service), self._observed.images[service.name]
        has_nvidia = old is not None and any(gpu.vendor == NVIDIA for gpu in self._gpus_of(old))
        if has_nvidia and not image:
            # Until the pull tells, it is taken to need what it has.
            return True
        needs_cuda = requirements.needs_cuda(image, spec)
        if old and old.is_running and not has_nvidia and image and image.id == old.image_id:
            # What runs on another vendor's GPUs is left alone until it changes.
            return needs_cuda and old.record.digests != self._digests(spec)
        return needs_cuda

    def _claims_digest(self, service: Service) -> str:
        return self._host.digest(
            [
                [
                    request.spec,
                    sorted(request.accelerator_ids),
                    request.all,
                    sorted(claim.capabilities),
                    {**claim.options},
                ]
                for claim in service.gpus
                for request in [claim.request]
            ]
        )

    def _change(
        self, service: Service, replica: int, old: ManagedContainer | None, own: list[list[Accelerator]]
    ) -> Change:
        spec, image = Spec(service), self._observed.images[service.name]
        gpus = [accelerator for claim in own for accelerator in claim]
        spec.check_isolation(self._host, gpus)
        record = Record(
            project=self._part.project.name,
            service=service.name,
            replica=replica,
            name=engine_config.container_name(self._part.project, service, replica),
            image=service.image,
            owner=self._part.owner,
            shares=[list(map(keys.key_of, claim)) for claim in own],
            digests=self._digests(spec),
            depth=self._depth(service),
            run=self._part.run,
            execution=self._part.execution,
        )
        asked = spec.variables
        access = spec.grant(self._host, self._observed.info, image, own)
        self._plan.notes += [
            f"In {service.name}, gpufleet sets {name} itself, to match the accelerators that it has."
            for name, value in spec.variables.items()
            if "_VISIBLE_" in name and asked.get(name, value) != value and not (gpus and asked[name] == "all")
        ]
        nodes = sorted(spec.device_nodes.intersection(node for gpu in gpus for node in gpu.device_nodes))
        change = Change(
            spec,
            self._confined(spec, dataclasses.replace(record, nodes=nodes)),
            old,
            stale_spec=access.stale_spec,
        )
        if old:
            self._compare(change, old, access)
        if change.starts:
            self._check_start(change, access, gpus)
        return change

    def _confined(self, spec: Spec, record: Record) -> Record:
        if not (user := self._part.user):
            return record
        account = self._observed.accounts.get(record.service)
        if account and spec.body["HostConfig"].get("CapAdd"):
            self._plan.notes.append(
                f"{record.service} runs as your account, which has no capabilities, so cap_add has no effect."
            )
        paths = spec.confine(user, account)
        if account and not paths["paths"]:
            self._plan.notes.append(
                f"{record.service} runs as your account, as it shares a volume or a namespace with a service "
                "that has host paths."
            )
        return dataclasses.replace(
            record, user=user.name, account=account.name if account else "", host_paths=paths
        )

    def _check_start(self, change: Change, access: Access, gpus: list[Accelerator]) -> None:
        name, image = change.record.name, self._observed.images[change.service.name]
        requirements.check_vendor(change.service, image, gpus)
        if change.is_new and access.refusal:
            raise FailedPreconditionError(f"Docker cannot give {name} its GPUs. {access.refusal}")
        if access.needs_nvidia_hook and self._host.lacks_nvidia_toolkit:
            evidence = "Docker has had no device driver for them since it started."
            raise no_toolkit(name, evidence, access.stale_spec)
        if image:
            requirements.check(image, change.spec, gpus, self._host.allocator.info)
        if change.is_new and access.stale_spec:
            self._plan.notes.append(f"{change.service.name} gets its GPUs without CDI. {access.stale_spec}")

    def _digests(self, spec: Spec) -> dict[str, str]:
        digests = spec.digests(self._host) | {_GPUS: self._claims_digest(spec.service)}
        if user := self._part.user:
            account = self._observed.accounts.get(spec.service.name)
            digests[_USER] = self._host.digest([user.name, account and dataclasses.asdict(account)])
        return digests

    def _compare(self, change: Change, old: ManagedContainer, access: Access) -> None:
        limits = change.spec.limit_changes(old, self._observed.info)
        reasons = list(self._reasons_to_recreate(change, old))
        if limits.lifts_one:
            reasons.append("Docker cannot lift a limit in place")
        elif limits.names and not access.survives_update:
            reasons.append("an update would cut it off from its MIG slice")
        renewed = self._renewed_dependencies(change)
        if old.uses_cdi and not access.uses_cdi and (renewed or not old.is_running):
            reasons.append("its CDI spec is stale or gone")
        if reasons:
            change.action, change.reason = pb.ACTION_RECREATE, "; ".join(reasons)
            return
        change.id = old.id
        change.restarts = old.is_running and bool(renewed)
        if limits.names:
            change.action, change.reason = pb.ACTION_UPDATE, f"{', '.join(limits.names)} changed"
        elif change.restarts or not old.is_running:
            change.action = pb.ACTION_START
            change.reason = f"it restarts with {renewed[0]}" if change.restarts else "it had stopped"
        else:
            change.action = pb.ACTION_KEEP

    def _reasons_to_recreate(self, change: Change, old: ManagedContainer) -> Iterator[str]:
        before, after, image = old.record, change.record, self._observed.images[change.service.name]
        settings = sorted(before.digests.keys() | after.digests.keys())
        changed = [
            words(setting)
            for setting in settings
            if before.digests.get(setting) != after.digests.get(setting)
        ]
        if before.image != after.image or (image and image.id != old.image_id):
            changed.append("the image")
        elif not image:
            yield "if the pull brings a newer image"
        if before.name != after.name:
            changed.append("the name")
        if changed:
            yield f"{', '.join(dict.fromkeys(changed))} changed"
        had, gets = ({gpu.id for gpu in record.accelerators(self._present)} for record in (before, after))
        if had != gets or len(had) != len(before.keys):
            yield from [] if _GPUS in changed else ["it gets other accelerators"]
        elif before.nodes != after.nodes:
            yield "its device nodes were renumbered"
        for name in change.spec.joined_services:
            if self._plan.of(name)[0].id not in before.joined:
                yield f"it shares a namespace with {name}, which is new"
        for resource in self._observed.missing:
            if resource.kind == resources.NETWORK and resource.name in old.networks:
                yield f"the network {resource.name} is gone"
        if change.spec.has_restart_policy and not old.has_restart_policy and before.digests == after.digests:
            yield "it was stopped for good"
        if old.state in ("dead", "removing"):
            yield "it cannot be started again"

    def _renewed_dependencies(self, change: Change) -> list[str]:
        joined = change.spec.joined_services
        followed = [dependency.service for dependency in change.service.dependencies if dependency.restart]
        return [
            *(name for name in joined if self._plan.of(name)[0].starts),
            *(
                name
                for name in followed
                if any(
                    followed_change.is_new or followed_change.restarts
                    for followed_change in self._plan.of(name)
                )
            ),
        ]
