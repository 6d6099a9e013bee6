"""One deploy: place it, have every shim check its share, and then apply host after host."""

import asyncio
from dataclasses import dataclass, replace

from gpufleet.common.v1.project_pb2 import (
    ACTION_KEEP,
    ACTION_REMOVE,
    CONDITION_COMPLETED,
    CONDITION_HEALTHY,
    Project,
    Step,
)
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import DeployProjectRequest, HostPlacement, Plan
from gpufleet.shim.v1.workload_service_pb2 import ApplyProjectRequest
from gpufleet_inventory.projects import plans
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.projects.fitting import require_engine
from gpufleet_inventory.projects.footprints import Footprint
from gpufleet_inventory.projects.grouping import Replica, replica_key
from gpufleet_inventory.projects.hosts import is_in_doubt
from gpufleet_inventory.projects.prefetching import prefetch
from gpufleet_inventory.projects.searching import HostSearch
from gpufleet_inventory.projects.shares import share_of
from gpufleet_inventory.projects.turns import Tell
from gpufleet_rpc import errors, logs

CHECK_SECONDS = 30.0

log = logs.logger("inventory")


@dataclass
class _Part:
    """One host's part in the deploy."""

    host: Instance
    replicas: list[Replica]
    share: Project
    before: Footprint
    steps: list[Step]
    notes: list[str]

    @property
    def changes(self) -> bool:
        return bool(self.before.record.asked_replicas) or any(s.action != ACTION_KEEP for s in self.steps)

    def may_go_elsewhere(self, failure: errors.GpufleetError) -> bool:
        """A job or a health check that fails is not the host's fault, and is not tried on the next."""
        awaited = {each.condition for service in self.share.services for each in service.dependencies}
        may_have_run = (
            awaited & {CONDITION_HEALTHY, CONDITION_COMPLETED} and failure.code != "RESOURCE_EXHAUSTED"
        )
        return not (may_have_run or self.before.replicas)


class Deploy:
    def __init__(self, context: Context, request: DeployProjectRequest) -> None:
        self._context = context
        self._request = request
        self._name = request.project.name
        self._search = HostSearch(context, request.project, request.origin)

    async def carry_out(self, tell: Tell) -> None:
        while True:
            plan, parts = await self._plan()
            plans.check_current(plan, self._request.plan_id)
            tell(plan)
            if self._request.validate_only or await self._apply_all(parts, tell):
                return

    async def _plan(self) -> tuple[Plan, list[_Part]]:
        while True:
            footprints = self._context.footprints.of(self._name)
            occupied = {name: each.host for name, each in footprints.items() if each.replicas}
            for host in occupied.values():
                self._require_reachable(host)
            layout = await self._search.lay_out()
            parts = []
            for name, host in sorted((occupied | layout.hosts).items()):
                replicas = layout.replicas.get(name, [])
                before = footprints.get(name) or Footprint(host, [], HostPlacement())
                parts.append(_Part(host, replicas, share_of(self._request.project, replicas), before, [], []))
            refusals = await asyncio.gather(*map(self._check, parts))
            for part, refusal in zip(parts, refusals, strict=True):
                if refusal:
                    await self._search.refused(part.host, part.share, refusal)
            if not any(refusals):
                return _in_order(parts, layout.notes)

    def _require_reachable(self, host: Instance) -> None:
        try:
            require_engine(host)
        except errors.GpufleetError as error:
            raise errors.FailedPreconditionError(
                f"{self._name} has containers on {host.name}, which may still run, so nothing was changed. "
                f"{error} If it is gone for good, run `gpufleet host rm --force {host.name}`."
            ) from None

    async def _check(self, part: _Part) -> errors.GpufleetError | None:
        """Fills in the part's steps. As nothing changes, even silence may be taken for a refusal."""
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                async for each in self._context.hosts.progress(part.host, self._asking(part, True)):
                    part.steps += [each.step] if each.HasField("step") else []
                    part.notes += [each.note] if each.note else []
        except TimeoutError:
            return errors.DeadlineExceededError(f"{part.host.name} did not check its part in time.")
        except errors.GpufleetError as refusal:
            return refusal
        return None

    async def _apply_all(self, parts: list[_Part], tell: Tell) -> bool:
        """False if a new host has failed, and another may be tried."""
        may_plan_again = not self._request.plan_id
        # The first host checks its images before it changes anything. The others must do so before that.
        for part in [each for each in parts if each.changes][1:]:
            has_pulled = await prefetch(self._context.hosts, part.host, part.share, tell)
            if has_pulled and (refusal := await self._check(replace(part, steps=[], notes=[]))):
                if not may_plan_again:
                    raise refusal
                await self._search.refused(part.host, part.share, refusal)
                return False
        for part in parts:
            try:
                await (self._apply(part, tell) if part.changes else self._remember(part, is_over=True))
            except errors.GpufleetError as error:
                left = self._context.footprints.of(self._name).get(part.host.name)
                if not (may_plan_again and part.may_go_elsewhere(error)) or (left and left.replicas):
                    raise
                await self._search.refused(part.host, part.share, error)
                return False
            may_plan_again &= not part.changes
        return True

    async def _apply(self, part: _Part, tell: Tell) -> None:
        await self._remember(part, is_over=False)
        try:
            await self._context.hosts.insist(part.host, self._asking(part, False), tell)
        except errors.GpufleetError as error:
            if is_in_doubt(error):
                raise errors.UnavailableError(
                    f"{error} It may have done its part, so no other host was asked. Deploy again later."
                ) from None
            if await self._context.hosts.catch_up(part.host, self._name):
                await self._take_back(part)
            raise
        await self._remember(part, is_over=await self._context.hosts.catch_up(part.host, self._name))
        log.info("project deployed", project=self._name, instance=part.host.name, owner=self._request.owner)

    def _asking(self, part: _Part, validate_only: bool) -> ApplyProjectRequest:
        return ApplyProjectRequest(
            project=part.share,
            owner=self._request.owner,
            blocks=part.host.blocks,
            validate_only=validate_only,
        )

    async def _remember(self, part: _Part, *, is_over: bool) -> None:
        async with self._context.footprints.editing(self._name, part.host) as record:
            asked = {*record.asked_replicas, *(each.key for each in part.replicas)}
            record.asked_replicas[:] = [] if is_over else sorted(asked)
            _anchor(record, part, part.replicas)

    async def _take_back(self, part: _Part) -> None:
        """After a failure, only what did come to be is bound to the host."""
        there = {
            replica_key(container.service, container.replica)
            for footprint in self._context.footprints.of(self._name).values()
            for container in footprint.containers
            if container.instance == part.host.name
        }
        async with self._context.footprints.editing(self._name, part.host) as record:
            record.ClearField("asked_replicas")
            _anchor(record, part, [each for each in part.replicas if each.key in there])


def _anchor(record: HostPlacement, part: _Part, replicas: list[Replica]) -> None:
    used = {name for each in replicas for name in each.ties.named_volumes}
    own = {each.name for each in part.share.volumes if each.name in used and not each.external}
    anchored = {each.key for each in replicas if each.ties.has_volumes}
    record.volumes[:] = sorted(own.union(part.before.record.volumes))
    record.anchored_replicas[:] = sorted(anchored.union(part.before.record.anchored_replicas))


def _in_order(parts: list[_Part], notes: list[str]) -> tuple[Plan, list[_Part]]:
    """What moves starts on its new host before it leaves the old. It has no volumes, or it would not move."""
    placed = {replica.key for part in parts for replica in part.replicas}

    def gives_up_a_replica(part: _Part) -> bool:
        removed = (step.container for step in part.steps if step.action == ACTION_REMOVE)
        return any(replica_key(each.service, each.replica) in placed for each in removed)

    parts = sorted(parts, key=lambda part: (gives_up_a_replica(part), not part.replicas))
    steps = [step for part in parts for step in part.steps]
    changing = [part.host.name for part in parts if part.changes]
    return plans.plan_of(steps, changing, [*notes, *(note for part in parts for note in part.notes)]), parts
