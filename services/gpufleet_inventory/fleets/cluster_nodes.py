"""Keeps one fleet's instances in sync with its Kubernetes cluster's nodes."""

import asyncio
import copy
import functools
import itertools
import uuid
from dataclasses import replace

import tenacity

from gpufleet.inventory.v1.fleet_service_pb2 import Fleet
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE, Instance, InstanceStatus
from gpufleet_inventory.hosts import expectations
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change
from gpufleet_kubernetes.mirror import Mirror, Report
from gpufleet_rpc import errors, lifecycle, logs

# Bounds the writes that a busy cluster can cause.
BATCH_PAUSE_SECONDS = 0.2

log = logs.logger("inventory")


class ClusterNodes:
    """Follows one cluster, and stores the changes to its nodes as changes to instances."""

    def __init__(self, store: StateStore, fleet: str) -> None:
        self._store = store
        self._fleet = fleet
        self.saved_fleet: Fleet | None = None
        own = (
            instance
            for instance in store.cache
            if instance.fleet == fleet and instance.HasField("kubernetes")
        )
        self._id_by_node = {instance.kubernetes.name: instance.id for instance in own}

    async def follow(self, mirror: Mirror) -> None:
        """Until cancelled."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(errors.UnavailableError),
            wait=tenacity.wait_random_exponential(0.5, min=0.5, max=10),
        )
        failure = None
        async with lifecycle.in_background(mirror.follow(), lifecycle.abort):
            while report := await mirror.next_report():
                if report.failure and report.failure != failure:
                    log.warning("cluster unreachable", fleet=self._fleet, reason=report.failure)
                elif failure and not report.failure:
                    log.info("cluster online", fleet=self._fleet)
                failure = report.failure
                await retrying(self._save, report)
                await asyncio.sleep(BATCH_PAUSE_SECONDS)

    def change_for(self, report: Report) -> Change:
        """Needs the store's lock. It has only what differs."""
        if report.failure:
            pairs = ((instance, _unreachable(instance, report.failure)) for instance in self._instances())
            return Change(updated=[after for before, after in pairs if after != before])
        nodes = (dict.fromkeys(self._id_by_node) if report.is_complete else {}) | report.nodes
        added: dict[str, Instance] = {}
        updated, removed_ids = [], []
        marked = functools.partial(expectations.marked, fleets=self._store.records(Fleet))
        for node, seen in nodes.items():
            before = self._store.cache.by_id(self._id_by_node.get(node))
            if before and not seen:
                removed_ids.append(before.id)
            elif before and seen and (after := marked(_carried_over(before, seen))) != before:
                updated.append(after)
            elif seen and not before:
                new = Instance(id=str(uuid.uuid4()), name=self._free_name(node, added), fleet=self._fleet)
                new.create_time.GetCurrentTime()
                added[new.name] = marked(_carried_over(new, seen))
        return Change(added=list(added.values()), updated=updated, removed_ids=removed_ids)

    async def _save(self, report: Report) -> None:
        async with self._store.writing():
            change = self.change_for(report)
            fleet = self._store.records(Fleet)[self._fleet]
            if fleet.status_message != (report.failure or ""):
                self.saved_fleet = _with_failure(fleet, report.failure)
                change = replace(change, saved_records=[self.saved_fleet])
            if not (change.added or change.updated or change.removed_ids or change.saved_records):
                return
            await self._store.commit(change)
            self._id_by_node |= {instance.kubernetes.name: instance.id for instance in change.added}
            if change.removed_ids:
                self._id_by_node = {instance.kubernetes.name: instance.id for instance in self._instances()}

    def _instances(self) -> list[Instance]:
        return list(filter(None, map(self._store.cache.by_id, self._id_by_node.values())))

    def _free_name(self, node: str, added: dict[str, Instance]) -> str:
        qualified = f"{node}.{self._fleet}"[:240]
        names = itertools.chain([node, qualified], (f"{qualified}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in added and not self._store.cache.is_taken(name))


def _carried_over(before: Instance, seen: Instance) -> Instance:
    """All that the cluster tells is replaced, and what the inventory keeps stays."""
    after = _with_status(before, seen.status)
    for name in ("info", "health", "gpu_driver", "usage", "kubernetes", "status_message"):
        after.ClearField(name)
    after.MergeFrom(seen)
    after.name = before.name
    return after


def _with_failure(fleet: Fleet, failure: str | None) -> Fleet:
    after = copy.deepcopy(fleet)
    after.ClearField("status_message")
    after.MergeFrom(Fleet(status_message=failure))
    return after


def _unreachable(before: Instance, failure: str) -> Instance:
    after = _with_status(before, INSTANCE_STATUS_UNREACHABLE)
    after.status_message = failure
    return after


def _with_status(before: Instance, status: InstanceStatus.ValueType) -> Instance:
    after = Instance()
    after.CopyFrom(before)
    if status != before.status:
        after.status = status
        after.status_time.GetCurrentTime()
    return after
