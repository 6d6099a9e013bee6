"""Decides what becomes of a container that is there, by comparing it with the one that is wanted."""

from collections.abc import Iterator

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_shim.projects.plan import Change, Observed, Plan
from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.runtimes.docker import project_images, resources
from gpufleet_shim.runtimes.docker.access import Access
from gpufleet_shim.runtimes.docker.spec import words

# Keys of `Record.digests`, which are also what a user is told has changed.
GPUS = "the device request"
USER = "the owner or their account"


class Comparison:
    """Fills in the action and the reason of each change, given those that the plan has so far."""

    def __init__(self, plan: Plan, observed: Observed, present: list[Accelerator]) -> None:
        self._plan, self._observed, self._present = plan, observed, present

    def decide(self, change: Change, old: ManagedContainer, access: Access) -> None:
        if old in self._observed.takeover.containers:
            change.action, change.reason = pb.ACTION_RECREATE, f"it replaces Docker Compose's {old.name}"
            return
        limits = change.spec.limit_changes(old, self._observed.info)
        reasons = list(self._reasons_to_recreate(change, old))
        if limits.lifts_one:
            reasons.append("Docker cannot lift a limit in place")
        elif limits.names and self._observed.info.is_podman:
            reasons.append("Podman cannot change every limit in place")
        elif limits.names and not access.survives_update:
            reasons.append("an update would cut it off from its MIG slice")
        renewed = self._renewed_dependencies(change)
        if old.uses_cdi and not access.uses_cdi and (renewed or not old.is_running):
            reasons.append("its CDI spec is stale or gone")
        if change.service.force_recreate:
            reasons.append("that was asked for")
        if reasons:
            change.action, change.reason = pb.ACTION_RECREATE, "; ".join(reasons)
            return
        change.id = old.id
        change.restarts = old.is_running and bool(renewed)
        change.has_new_limits = bool(limits.names)
        sent = sorted(
            self._observed.sent.changed.intersection(one.name for one in change.service.local_binds)
        )
        if changed := [*limits.names, *([f"the files of {', '.join(sent)}"] if sent else [])]:
            change.action, change.reason = pb.ACTION_UPDATE, f"{', '.join(changed)} changed"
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
            is_built = project_images.is_built(change.service)
            yield "if the build gives another image" if is_built else "if the pull brings a newer image"
        if before.name != after.name:
            changed.append("the name")
        if changed:
            yield f"{', '.join(dict.fromkeys(changed))} changed"
        had, gets = ({gpu.id for gpu in record.reached(self._present)} for record in (before, after))
        if had != gets or len(had) != len(before.keys or before.watched_keys):
            yield from [] if GPUS in changed else ["it gets other accelerators"]
        elif before.nodes != after.nodes:
            yield "its device nodes were renumbered"
        for name in change.spec.joined_services:
            if self._plan.of(name)[0].id not in before.joined:
                yield f"it shares a namespace with {name}, which is new"
        for name in change.spec.volume_sources:
            if self._plan.of(name)[0].id not in before.joined:
                yield f"it has the volumes of {name}, which is new"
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
