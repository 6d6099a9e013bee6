"""Tracks which hosts have not reported since a restore, and so may have work that the backup lacks."""

import asyncio
import contextlib
from collections.abc import Mapping

from gpufleet.common.v1.usage_pb2 import Usage
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE, Instance, Restore
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change

# Longer than it takes to find that a host does not answer.
WAIT_SECONDS = 20.0
_POLL_SECONDS = 0.05


async def begin(store: StateStore) -> None:
    """Marks every host as unconfirmed, if the last change to the database was a restore."""
    store.records(Restore)
    if store.was_just_restored:
        async with store.writing():
            ids = [host.id for host in store.cache if host.address and not host.simulated]
            if store.was_just_restored and ids:
                await store.commit(Change(saved_records=[Restore(unconfirmed_instance_ids=ids)]))


def unconfirmed(store: StateStore) -> list[Instance]:
    return [host for host in _listed(store) if not _needs_no_docker(host)]


def confirming(store: StateStore, reports: Mapping[str, Usage]) -> Change:
    """The change that records which hosts have told their containers. Call it with the write lock."""
    if (before := store.records(Restore).get("")) is None:
        return Change()
    told = {instance_id for instance_id, usage in reports.items() if not usage.containers_unknown}
    after = Restore(unconfirmed_instance_ids=[host.id for host in _listed(store) if host.id not in told])
    if not after.unconfirmed_instance_ids:
        return Change(deleted_records=[after])
    return Change(saved_records=[after] if after != before else [])


async def wait_for_reports(store: StateStore) -> None:
    """Waits until each unconfirmed host has reported, or it or its Docker was found unreachable."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WAIT_SECONDS):
            while any(map(_is_awaited, unconfirmed(store))):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


def _listed(store: StateStore) -> list[Instance]:
    restore = store.records(Restore).get("", Restore())
    return list(filter(None, map(store.cache.by_id, restore.unconfirmed_instance_ids)))


def _is_awaited(host: Instance) -> bool:
    return host.status != INSTANCE_STATUS_UNREACHABLE and not host.usage.containers_unknown


def _needs_no_docker(host: Instance) -> bool:
    """A host without Docker never tells its containers, and must not hold up the fleet for good."""
    codes = {problem.code for problem in host.info.problems}
    return host.usage.containers_unknown and "docker_unreachable" not in codes
