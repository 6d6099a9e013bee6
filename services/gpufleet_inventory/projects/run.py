"""One `gpufleet run`: a project of one container, on the first host that takes it."""

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1.project_service_pb2 import RunContainerRequest
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts import capabilities
from gpufleet_inventory.projects import context
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.projects.cuda import CudaNeeds
from gpufleet_inventory.scheduling.assignments import Outcome
from gpufleet_inventory.scheduling.delivery import Delivery
from gpufleet_inventory.scheduling.dispatcher import RefusedError
from gpufleet_inventory.scheduling.requests import ProjectRequest, Refusals
from gpufleet_inventory.scheduling.shim_calls import is_silence
from gpufleet_rpc import errors, request_ids
from gpufleet_rpc.progress import ProgressStream


class Run:
    """The dispatcher's work for one RunContainer call."""

    def __init__(
        self,
        shared: Context,
        asked: RunContainerRequest,
        principal: Principal,
        progress: ProgressStream[Progress],
    ) -> None:
        self.max_refusals = context.MAX_REFUSALS
        self._context, self._asked, self._progress = shared, asked, progress
        self._name, self._principal = asked.project.name, principal
        self._cuda = CudaNeeds(shared.calls, asked.project)
        self._has_started = False

    async def dispatch(self) -> None:
        with self._cuda.explaining():
            await self._context.dispatcher.dispatch(self)

    def request(self, refusals: Refusals) -> ProjectRequest:
        asked = self._asked
        return ProjectRequest(
            request_ids.new(),
            self._cuda.project,
            self._principal.owner(asked.owner),
            asked.origin,
            refusals,
            must_be_new=True,
            requester=self._principal.requester,
        )

    def is_wanted(self) -> bool:
        return self._progress.is_heard

    async def carry_out(self, delivery: Delivery) -> None:
        [part] = delivery.parts
        if self._is_interactive() and (refusal := capabilities.why_not(part.host, capabilities.EXEC)):
            raise RefusedError({part.host.name: errors.FailedPreconditionError(refusal)})
        try:
            await delivery.run(part, self._asked.project, self._pass_on, detach=self._asked.detach)
        except errors.GpufleetError as error:
            if is_silence(error):
                raise errors.UnavailableError(
                    f"{error} The container may be running, so no other host was asked. "
                    f"`gpufleet down {self._name}` removes it."
                ) from None
            is_left = any(footprint.containers for footprint in self._context.footprints(self._name).values())
            if self._has_started or is_left or delivery.outcome(part) is Outcome.IN_DOUBT:
                raise
            raise RefusedError(await self._cuda.learn_from(part, error)) from None

    def _is_interactive(self) -> bool:
        config = dict(self._asked.project.services[0].engine_config.items())
        is_attachable = config.get("StdinOnce") and (config.get("Tty") or config.get("OpenStdin"))
        return bool(is_attachable) and not self._asked.detach

    async def _pass_on(self, progress: Progress) -> None:
        if progress.HasField("step"):
            self._has_started = True
            if not self._asked.detach:
                # All that is left is to pass on its output. The container goes on either way.
                self._progress.end_with_caller()
        self._progress.send(progress)
        await self._progress.drain()
