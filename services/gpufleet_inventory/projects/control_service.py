"""The methods of the inventory's ProjectService that change no container's settings."""

import contextlib
import functools
from collections.abc import AsyncIterator

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1 import project_service_pb2 as api
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.hosts.dialing import Dialer
from gpufleet_inventory.projects import control, pulls
from gpufleet_inventory.projects.context import Context
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_rpc.handlers import Reply
from gpufleet_rpc.progress import BackgroundTasks

_BROKEN_OFF = "This was broken off, as the project is being removed or the inventory is stopping."


class Controls:
    """Stops, starts and restarts projects, and pulls their images."""

    def __init__(self, store: StateStore, context: Context, tasks: BackgroundTasks, dialer: Dialer) -> None:
        self._store, self._context, self._tasks, self._dialer = store, context, tasks, dialer

    async def ControlProject(
        self, request: api.ControlProjectRequest, principal: Principal
    ) -> AsyncIterator[Reply]:
        control.check(request.control)
        await self._store.catch_up()
        work = functools.partial(control.carry_out, self._context, request.control, principal)
        async for update in self._tasks.stream(work, _BROKEN_OFF):
            assert isinstance(update, Progress)
            yield api.ControlProjectResponse(progress=update)

    async def PullImages(self, request: api.PullImagesRequest, principal: Principal) -> AsyncIterator[Reply]:
        await self._store.catch_up()
        async with contextlib.aclosing(pulls.pull(self._context, self._dialer, request, principal)) as news:
            async for progress in news:
                yield api.PullImagesResponse(progress=progress)
