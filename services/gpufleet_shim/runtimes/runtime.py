"""The protocol through which the shim starts, watches, reads and stops containers, whatever runs them.

A job needs less, and may be a plain process. Its protocol is `jobs.runner.Runner`, whose implementation for
containers builds on this one.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from gpufleet_shim.runtimes.containers import ManagedContainer, Record, Settings, Survey

# Whether it went to standard error, and the bytes.
Output = tuple[bool, bytes]
# `next-exit` is for a container that is yet to start.
Until = Literal["removed", "not-running", "next-exit"]


class Runtime(Protocol):
    """Controls containers that exist, by id. Each runtime has its own way to describe and create them.

    They outlive the shim, which recovers them with a survey. A method raises `EngineDownError` if the
    runtime does not answer, and `EngineRefusalError` if it refuses.
    """

    async def survey(self, project: str | None) -> Survey:
        """Lists all that the runtime has. Nothing about the given project comes from a cache."""

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Calls back whenever a survey may find something new, until it is cancelled."""

    async def inspect(self, container_id: str, record: Record) -> ManagedContainer | None:
        """Returns the container as it is now, or None if it is gone."""

    async def ran_out_of_memory(self, container: ManagedContainer) -> bool:
        """Whether the runtime saw the kernel kill a process of this container, which has exited."""

    async def start(self, container_id: str) -> None:
        """Starts a container that is new or has stopped."""

    async def stop(self, container_id: str, grace_seconds: int | None = None) -> None:
        """Returns when it has stopped or is gone. By default it gets its own grace period."""

    async def restart(self, container_id: str, grace_seconds: int | None = None) -> None:
        """Stops a running container and starts it again, even one that is removed when it exits."""

    async def suspend(self, container: ManagedContainer, grace_seconds: int | None = None) -> None:
        """Stops it, and takes its restart policy away until `start`."""

    async def remove(self, container_id: str, *, volumes: bool = False) -> None:
        """Returns when it is gone. With `volumes`, its anonymous volumes go too."""

    async def rename(self, container_id: str, name: str) -> None:
        """Gives it another name, while it runs."""

    async def update(self, container_id: str, settings: Settings) -> None:
        """Changes its limits or its restart policy, while it runs."""

    async def clear_restart_policy(self, container_id: str) -> None:
        """Keeps the runtime from starting it again."""

    def attach(
        self, container_id: str, *, has_tty: bool
    ) -> AbstractAsyncContextManager[AsyncIterator[Output]]:
        """Gives all that it prints after the block is entered. It is held up while that is unread."""

    def expect_exit(
        self, container_id: str, until: Until = "removed"
    ) -> AbstractAsyncContextManager[Callable[[], Awaitable[int]]]:
        """Gives a function that waits for that, and returns the container's exit status."""

    def logs(
        self,
        container_id: str,
        *,
        has_tty: bool,
        follow: bool = False,
        tail: int | None = None,
        since: float = 0,
        timestamps: bool = False,
    ) -> AsyncIterator[Output]:
        """Yields what it has printed, or only the last `tail` lines, or what came `since` a time."""
