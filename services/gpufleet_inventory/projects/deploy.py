"""One `gpufleet deploy`: every shim checks its part, and then they apply it, host after host."""

import asyncio
from dataclasses import dataclass, field

from gpufleet.common.v1.project_pb2 import (
    ACTION_KEEP,
    ACTION_REMOVE,
    CONDITION_COMPLETED,
    CONDITION_HEALTHY,
    PULL_POLICY_BUILD,
    PULL_POLICY_NEVER,
    Progress,
    Project,
    Step,
)
from gpufleet.inventory.v1.project_service_pb2 import DeployProjectRequest, HostPlacement, Plan
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts.capabilities import DEPLOY_OPTIONS
from gpufleet_inventory.projects import context, plans, readiness
from gpufleet_inventory.projects.context import Context, Updates
from gpufleet_inventory.projects.cuda import CudaNeeds
from gpufleet_inventory.projects.parts import project_for
from gpufleet_inventory.projects.prefetch import prefetch
from gpufleet_inventory.scheduling.assignments import Outcome
from gpufleet_inventory.scheduling.delivery import Delivery
from gpufleet_inventory.scheduling.dispatcher import RefusedError
from gpufleet_inventory.scheduling.footprints import Footprint, check_name_is_free, key_of, makers_of
from gpufleet_inventory.scheduling.groups import Replica
from gpufleet_inventory.scheduling.requests import Part, ProjectRequest, Refusals
from gpufleet_inventory.scheduling.shim_calls import is_silence
from gpufleet_offers import ownership
from gpufleet_rpc import errors, logs, request_ids

log = logs.logger("inventory")


@dataclass
class _Checked:
    """One host's part, and what its shim would do for it."""

    part: Part
    # What the shim is sent.
    project: Project
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    wants_uploads: bool = False
    refusal: errors.GpufleetError | None = None

    @property
    def changes(self) -> bool:
        return any(step.action != ACTION_KEEP for step in self.steps)

    @property
    def builds(self) -> bool:
        return any(service.HasField("build") for service in self.project.services)

    def may_go_elsewhere(self, failure: errors.GpufleetError) -> bool:
        """A job or a health check that fails is not the host's fault, and is not tried on the next."""
        awaited = {one.condition for service in self.project.services for one in service.dependencies}
        may_have_run = (
            awaited & {CONDITION_HEALTHY, CONDITION_COMPLETED} and failure.code != "RESOURCE_EXHAUSTED"
        )
        return not (may_have_run or self.part.before.replicas)


class Deploy:
    """The dispatcher's work for one DeployProject call."""

    def __init__(
        self, shared: Context, asked: DeployProjectRequest, principal: Principal, updates: Updates
    ) -> None:
        self.max_refusals = context.MAX_REFUSALS
        self._context, self._asked, self._updates = shared, asked, updates
        self._name, self._principal, self._owner = asked.project.name, principal, principal.owner(asked.owner)
        self._cuda = CudaNeeds(shared.calls, asked.project)
        self._has_asked_a_shim = False
        self._deployed: list[Part] = []

    async def dispatch(self) -> None:
        if user_name := self._principal.user_name:
            # The planner checks this too, but only after the wait for someone else's deploy.
            check_name_is_free(self._name, self._context.footprints(self._name).values(), user_name)
        async with self._context.locks.holding(self._name, self._updates):
            with self._cuda.explaining():
                await self._context.dispatcher.dispatch(self)
        asked, updates = self._asked, self._updates
        if asked.wait and not asked.validate_only:
            updates.end_with_caller()
            seconds = asked.wait_timeout.ToNanoseconds() / 1e9 if asked.HasField("wait_timeout") else None
            await readiness.wait(self._context.cache, asked.project, self._deployed, seconds, updates.send)

    def request(self, refusals: Refusals) -> ProjectRequest:
        asked = self._asked
        return ProjectRequest(
            request_ids.new(),
            self._cuda.project,
            self._owner,
            asked.origin,
            refusals,
            is_dry_run=asked.validate_only,
            requester=self._principal.requester,
            takes_over=asked.take_over,
        )

    def is_wanted(self) -> bool:
        return self._updates.is_heard or (self._has_asked_a_shim and not self._asked.validate_only)

    async def carry_out(self, delivery: Delivery) -> None:
        self._has_asked_a_shim = True
        checked = await asyncio.gather(*(self._check(delivery, part) for part in delivery.parts))
        if any(one.refusal for one in checked):
            raise await self._refused(*checked)
        checked = _in_order(checked)
        plan = _plan(checked, [*self._about_owners(checked), *delivery.notes, *self._cuda.notes])
        plans.check_current(plan, self._asked.plan_id)
        self._updates.send(plan)
        if not self._asked.validate_only:
            for number, one in enumerate(one for one in checked if one.changes):
                await self._get_ready(delivery, one, is_first=number == 0)
            await self._apply_all(delivery, checked)
            self._deployed = delivery.parts

    def _about_owners(self, checked: list[_Checked]) -> list[str]:
        makers = makers_of(one.part.before for one in checked if one.changes)
        whose = ownership.named(
            maker for maker in makers if maker.user or maker.owner not in ("", self._owner)
        )
        if self._principal.user or not whose:
            return []
        note = f"{self._name} belongs to {whose}, and this replaces their work."
        if any(maker.user for maker in makers):
            note += " They can still use the volumes and networks that they made."
        return [note]

    async def _check(self, delivery: Delivery, part: Part) -> _Checked:
        """As nothing changes, even silence may be taken for a refusal."""
        checked = _Checked(part, project_for(self._asked.project, part.replicas))
        try:
            for progress in await delivery.check(part, checked.project):
                checked.steps += [progress.step] if progress.HasField("step") else []
                checked.notes += [progress.note] if progress.note else []
                checked.wants_uploads |= progress.HasField("wanted_upload")
        except errors.GpufleetError as refusal:
            checked.refusal = refusal
        return checked

    async def _refused(self, *checked: _Checked) -> RefusedError:
        refusals: dict[str, errors.GpufleetError] = {}
        for one in checked:
            if one.refusal:
                refusals |= await self._cuda.learn_from(one.part, one.refusal)
        return RefusedError(refusals)

    async def _get_ready(self, delivery: Delivery, one: _Checked, *, is_first: bool) -> None:
        """No host changes anything before each has its files and images. The first pulls as it applies."""
        host = one.part.host
        if DEPLOY_OPTIONS in host.info.capabilities and (one.wants_uploads or one.builds):
            await self._prepare(delivery, one)
        elif not is_first and await prefetch(self._context.calls, host, one.project, self._updates.send):
            again = await self._check(delivery, one.part)
            if again.refusal:
                raise again.refusal if self._asked.plan_id else await self._refused(again)

    async def _prepare(self, delivery: Delivery, one: _Checked) -> None:
        def pass_on(progress: Progress) -> None:
            # A caller that has left sends no files, and Ctrl-C is how a person ends a build.
            if progress.WhichOneof("news") in ("wanted_upload", "build_output"):
                self._updates.end_with_caller()
            self._updates.send(progress)

        try:
            await delivery.prepare(one.part, one.project, pass_on)
        except errors.GpufleetError as error:
            if self._asked.plan_id or one.part.before.replicas or delivery.would_fail_anywhere(error):
                raise
            raise RefusedError(await self._cuda.learn_from(one.part, error)) from None
        finally:
            self._updates.outlive_caller()
        for service in one.project.services:
            if service.pull_policy == PULL_POLICY_BUILD:
                # It has just been built.
                service.pull_policy = PULL_POLICY_NEVER

    async def _apply_all(self, delivery: Delivery, checked: list[_Checked]) -> None:
        may_plan_again = not self._asked.plan_id
        for one in checked:
            part, recorded = one.part, self._context.anchors.get(self._name, one.part.host)
            await self._anchor(one, recorded, part.replicas)
            if not one.changes:
                continue
            try:
                await delivery.apply(part, one.project, self._updates.send)
            except errors.GpufleetError as error:
                if is_silence(error):
                    raise errors.UnavailableError(
                        f"{error} It may have done its part, so no other host was asked. Deploy again later."
                    ) from None
                if delivery.outcome(part) is Outcome.IN_DOUBT:
                    raise
                # Only what did come to be is bound to the host.
                left = set(
                    map(
                        key_of,
                        self._context.footprints(self._name).get(part.host.name, Footprint()).containers,
                    )
                )
                await self._anchor(
                    one, recorded, [replica for replica in part.replicas if replica.key in left]
                )
                is_final = left or delivery.would_fail_anywhere(error)
                if is_final or not (may_plan_again and one.may_go_elsewhere(error)):
                    raise
                raise RefusedError(await self._cuda.learn_from(part, error)) from None
            may_plan_again = False
            log.info("project deployed", project=self._name, instance=part.host.name, owner=self._owner)

    async def _anchor(self, checked: _Checked, recorded: HostPlacement, replicas: list[Replica]) -> None:
        used = {name for replica in replicas for name in replica.ties.named_volumes}
        own = {
            volume.name for volume in checked.project.volumes if volume.name in used and not volume.external
        }
        anchored = {replica.key for replica in replicas if replica.ties.has_volumes}
        await self._context.anchors.set(
            self._name,
            checked.part.host,
            anchored.union(recorded.anchored_replicas),
            own.union(recorded.volumes),
            # The data stays its user's, also when an admin replaces the containers.
            recorded.user or self._principal.user_name,
        )


def _in_order(checked: list[_Checked]) -> list[_Checked]:
    """What moves starts on its new host before it leaves the old. It has no volumes, or it would not move."""
    placed = {replica.key for one in checked for replica in one.part.replicas}

    def gives_up_a_replica(one: _Checked) -> bool:
        return any(key_of(step.container) in placed for step in one.steps if step.action == ACTION_REMOVE)

    return sorted(checked, key=lambda one: (gives_up_a_replica(one), not one.part.replicas))


def _plan(checked: list[_Checked], notes: list[str]) -> Plan:
    steps = [step for one in checked for step in one.steps]
    changing = [one.part.host.name for one in checked if one.changes]
    return plans.plan_of(steps, changing, [*notes, *(note for one in checked for note in one.notes)])
