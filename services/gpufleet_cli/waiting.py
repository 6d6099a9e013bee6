"""Waits for an instance to reach some state. After the timeout, it is returned as it is."""

import asyncio
from collections.abc import Callable
from typing import Any

import tenacity

from gpufleet.client import Client
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_PENDING, Instance, InstanceStatus

_PAUSE_SECONDS = 0.05


def until_contacted(client: Client, instance: Instance, seconds: float) -> Instance:
    retrying = tenacity.Retrying(**_until(lambda now: now.status != INSTANCE_STATUS_PENDING, seconds))
    return retrying(client.get_instance, instance.id)


async def until_status_is(
    client: Client, instance: Instance, status: InstanceStatus.ValueType, seconds: float
) -> Instance:
    return await until(client, instance, lambda now: now.status == status, seconds)


async def until(
    client: Client, instance: Instance, condition: Callable[[Instance], bool], seconds: float
) -> Instance:
    """Waits without blocking the event loop, which may be running the services that are waited for."""
    retrying = tenacity.AsyncRetrying(**_until(condition, seconds))
    return await retrying(asyncio.to_thread, client.get_instance, instance.id)


def _until(condition: Callable[[Instance], bool], seconds: float) -> dict[str, Any]:
    return {
        "retry": tenacity.retry_if_not_result(condition),
        "wait": tenacity.wait_fixed(_PAUSE_SECONDS),
        "stop": tenacity.stop_after_delay(seconds),
        "retry_error_callback": lambda last: last.outcome.result(),
    }
