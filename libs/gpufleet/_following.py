"""Keeps streams going across lost connections, and a copy of the fleet by one of them."""

import random
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.inventory_service_pb2 import WatchInstancesResponse
from gpufleet_rpc.errors import GpufleetError, TooManyRequestsError, UnavailableError, UnimplementedError

Item = TypeVar("Item")

_RETRY_SECONDS = 1.0


def reconnecting(
    connect: Callable[[], Iterable[Item]],
    on_disconnect: Callable[[GpufleetError], object] | None = None,
    *,
    has_begun: bool = False,
    again: bool = False,
) -> Generator[Item, None, None]:
    """Yields what `connect` gives. Once it has begun, a lost connection is made anew.

    With `again`, so is one that has ended.
    """
    is_connected = has_begun
    while True:
        pause = _RETRY_SECONDS
        try:
            for item in connect():
                has_begun = is_connected = True
                yield item
            if not again:
                return
        except (UnavailableError, TooManyRequestsError) as error:
            if not has_begun:
                raise
            if is_connected and on_disconnect:
                on_disconnect(error)
            is_connected = False
            if isinstance(error, TooManyRequestsError):
                pause = error.retry_after_seconds
        time.sleep(pause * random.uniform(1, 1.5))


class Follower:
    def __init__(
        self, watch: Callable[[str], Iterable[WatchInstancesResponse]], poll: Callable[[], Iterable[Instance]]
    ) -> None:
        self._watch = watch
        self._poll = poll
        self._instances: dict[str, Instance] = {}
        self._resume_token = ""

    def states(
        self, on_disconnect: Callable[[GpufleetError], object] | None
    ) -> Generator[list[Instance], None, None]:
        return reconnecting(self._one_connection, on_disconnect, again=True)

    def _one_connection(self) -> Iterator[list[Instance]]:
        try:
            for step in self._watch(self._resume_token):
                if step.reset:
                    self._instances, self._resume_token = {}, ""
                for removed_id in step.removed_ids:
                    self._instances.pop(removed_id, None)
                self._instances |= {instance.id: instance for instance in step.instances}
                if step.synced:
                    self._resume_token = step.resume_token
                    yield sorted(self._instances.values(), key=lambda instance: instance.name)
        except UnimplementedError:
            yield list(self._poll())
