"""Connects to a cluster. The libraries for that are large, so they are imported only then."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet_rpc import errors, lifecycle

if TYPE_CHECKING:
    from gpufleet_kubernetes.api import Api

_CONNECT_SECONDS = 20.0


async def connect(cluster: KubernetesCluster) -> "Api":
    def work() -> "Api":
        from gpufleet_kubernetes import kubeconfig

        return kubeconfig.connect(cluster)

    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            return await lifecycle.in_daemon_thread(work)
    except TimeoutError:
        raise errors.UnavailableError("The kubeconfig, or a file that it names, does not open.") from None


class SharedConnection:
    """One connection for many calls, as a credential plugin is slow. After a failure it is made anew."""

    def __init__(self, cluster: KubernetesCluster) -> None:
        self._cluster = cluster
        self._current: Api | None = None
        self._users: Counter[Api] = Counter()
        self._connecting = asyncio.Lock()
        self._is_closed = False

    @contextlib.asynccontextmanager
    async def use(self) -> AsyncIterator["Api"]:
        """A credential that cannot be read, or has expired, is an UnavailableError, as it may be renewed."""
        async with self._connecting:
            try:
                api = self._current = self._current or await connect(self._cluster)
            except errors.GpufleetError as error:
                raise errors.UnavailableError(str(error)) from None
        self._users[api] += 1
        try:
            yield api
        except (errors.UnavailableError, errors.UnauthenticatedError) as error:
            if self._current is api:
                self._current = None
            raise errors.UnavailableError(str(error)) from None
        finally:
            self._users[api] -= 1
            await self._close_unused()

    async def aclose(self) -> None:
        """Calls that are under way go on."""
        self._is_closed = True
        await self._close_unused()

    async def _close_unused(self) -> None:
        if self._is_closed:
            self._current = None
        unused = [api for api, users in self._users.items() if not users and api is not self._current]
        for api in unused:
            del self._users[api]
        for api in unused:
            await api.aclose()
