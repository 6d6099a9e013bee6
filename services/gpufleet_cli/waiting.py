"""Waiting for the inventory to have looked at an instance."""

import asyncio
import time
from collections.abc import Callable

from gpufleet.client import Client
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_PENDING, Instance, InstanceStatus

_PAUSE_SECONDS = 0.05


def until_contacted(client: Client, instance: Instance, seconds: float) -> Instance:
    """Returns the instance as it is then, or when the time is up."""
    deadline = time.monotonic() + seconds
    while instance.status == INSTANCE_STATUS_PENDING and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        instance = client.get_instance(instance.id)
    return instance


async def until_status_is(
    client: Client, instance: Instance, status: InstanceStatus.ValueType, seconds: float
) -> Instance:
    """The same, for a process whose own event loop runs the services that are waited for."""
    return await until(client, instance, lambda now: now.status == status, seconds)


async def until(
    client: Client, instance: Instance, condition: Callable[[Instance], bool], seconds: float
) -> Instance:
    deadline = time.monotonic() + seconds
    while True:
        instance = await asyncio.to_thread(client.get_instance, instance.id)
        if condition(instance) or time.monotonic() > deadline:
            return instance
        await asyncio.sleep(_PAUSE_SECONDS)
