"""Tracks which hosts have not reported since a restore, and so may have work that the backup lacks."""

import asyncio
import contextlib
from collections.abc import Mapping

from gpufleet.inventory.v1.instance_pb2 import Instance, Restore
from gpufleet_inventory.hosts.observations import Facts, Observation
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
                await store.commit(
                    Change(saved_records=[Restore(unconfirmed_instance_ids=ids, awaited_instance_ids=ids)])
                )


def unconfirmed(store: StateStore) -> list[Instance]:
    return list(filter(None, map(store.cache.by_id, _restore(store).unconfirmed_instance_ids)))


def confirming(store: StateStore, observations: Mapping[str, Observation]) -> Change:
    """The change that records what was heard of these hosts, by id. Call it with the write lock."""
    if not (before := _restore(store)).unconfirmed_instance_ids:
        return Change()
    told = {key for key, seen in observations.items() if seen.facts and _tells_its_volumes(seen.facts)}
    after = Restore(
        unconfirmed_instance_ids=[host.id for host in unconfirmed(store) if host.id not in told],
        awaited_instance_ids=[key for key in before.awaited_instance_ids if key not in observations],
    )
    if not after.unconfirmed_instance_ids:
        return Change(deleted_records=[after])
    return Change(saved_records=[after] if after != before else [])


async def wait_for_reports(store: StateStore) -> None:
    """Waits until each host has reported since the restore, or was found unreachable."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WAIT_SECONDS):
            while any(map(store.cache.by_id, _restore(store).awaited_instance_ids)):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


def _restore(store: StateStore) -> Restore:
    return store.records(Restore).get("", Restore())


def _tells_its_volumes(facts: Facts) -> bool:
    """A host without Docker never lists its volumes, and must not hold up the fleet for good."""
    if not (facts.usage and facts.usage.containers_unknown):
        return True
    # A shim of release 0.1.0 has only the problem to tell that it needs Docker.
    codes = {problem.code for problem in facts.info.problems} if facts.info else set()
    return not facts.usage.volumes_expected and "docker_unreachable" not in codes
