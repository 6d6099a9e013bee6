"""Implements the calls that apply, list and remove fleets."""

import asyncio
import contextlib
import contextvars
import re
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import PurePath

from google.protobuf.message import Message

from gpufleet.inventory.v1 import fleet_service_pb2 as api
from gpufleet.inventory.v1.fleet_service_pb2 import Fleet
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.fleets.cluster_nodes import ClusterNodes
from gpufleet_inventory.hosts.expectations import NOTHING, Expected
from gpufleet_inventory.store.job_cache import cluster_site
from gpufleet_inventory.store.receipts import Receipt
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change
from gpufleet_kubernetes.connection import connect
from gpufleet_kubernetes.jobs.namespace import Namespace
from gpufleet_kubernetes.mirror import Mirror, Report
from gpufleet_offers.tolerations import parse_tolerations
from gpufleet_rpc import errors, lifecycle, logs, names, paging
from gpufleet_rpc.handlers import Reply

_CAPABILITIES = ("tolerations",)
_MAX_SETTING = 4096
_MOST_NAMED = 3
_NO_NODES = Report(is_complete=True)

log = logs.logger("inventory")


class Fleets:
    """Serves the calls about fleets, and follows each fleet's Kubernetes cluster."""

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._fleets = store.records(Fleet)
        self._followed: dict[str, tuple[ClusterNodes, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # The mirror that an apply has loaded, while its change is committed.
        self._loaded: dict[str, Mirror | None] = {}

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Follows the clusters in this replica's shards."""
        await self._follow_own()
        try:
            with self._store.listening(self._take_in, self._follow_own):
                yield
        finally:
            await lifecycle.cancel(*self._tasks)

    async def ListFleets(self, request: api.ListFleetsRequest, _principal: Principal) -> Reply:
        fleets, token = paging.page(self._fleets, request)
        return api.ListFleetsResponse(fleets=fleets, next_page_token=token, capabilities=_CAPABILITIES)

    async def ApplyFleet(self, request: api.ApplyFleetRequest, principal: Principal) -> Reply:
        if not request.name:
            raise errors.InvalidArgumentError("A fleet needs a name.")
        names.check(request.name, "fleet")
        cluster = request.kubernetes if request.HasField("kubernetes") else None
        expect, expected = request.expect if request.expect.ByteSize() else None, Expected(request.expect)
        fleet = Fleet(name=request.name, kubernetes=cluster, expect=expect)
        mirror = None if cluster is None else _mirror(_checked(cluster))
        # Outside the lock, so that a slow cluster holds up no other write.
        report = await _first_report(mirror, fleet.kubernetes) if mirror else _NO_NODES

        async def write() -> Message:
            # Only here, as the retry of a request that succeeded gets its reply whatever came since.
            if report.failure:
                raise errors.FailedPreconditionError(report.failure)
            before = self._fleets.get(fleet.name, Fleet())
            if _place_of_jobs(before) != _place_of_jobs(fleet):
                self._check_has_no_jobs(fleet.name, "change its namespace, context or kubeconfig")
            fleet.uid = before.uid or (uuid.uuid4().hex if fleet.kubernetes.namespace else "")
            reply = api.ApplyFleetResponse(fleet=fleet)
            change = self._change(fleet.name, report, expected).by(principal.token_name)
            self._loaded = {fleet.name: mirror}
            try:
                await self._store.commit(
                    replace(change, saved_records=[fleet], receipts=[Receipt(request, reply)])
                )
            finally:
                self._loaded = {}
            log.info("fleet applied", fleet=fleet.name, nodes=len(report.nodes))
            return reply

        return await self._store.once(request, write)

    async def RemoveFleet(self, request: api.RemoveFleetRequest, principal: Principal) -> Reply:
        async def write() -> Message:
            if (fleet := self._fleets.get(request.name)) is None:
                raise errors.NotFoundError(f"No fleet named {errors.quoted(request.name)} was applied.")
            # That is how an admin declares a cluster dead.
            self._check_has_no_jobs(fleet.name, "remove it", but_cancelled=bool(fleet.status_message))
            reply = api.RemoveFleetResponse()
            change = self._change(fleet.name, _NO_NODES, NOTHING).by(principal.token_name)
            await self._store.commit(
                replace(change, deleted_records=[fleet], receipts=[Receipt(request, reply)])
            )
            log.info("fleet removed", fleet=fleet.name)
            return reply

        return await self._store.once(request, write)

    def _check_has_no_jobs(self, name: str, purpose: str, *, but_cancelled: bool = False) -> None:
        """Their pods would run on, and nothing could follow or stop them."""
        jobs = self._store.jobs
        there = map(jobs.by_id.__getitem__, jobs.by_site.get(cluster_site(name), {}).values())
        if ids := sorted(job.id for job in there if not (but_cancelled and job.cancellation)):
            more = f" and {len(ids) - _MOST_NAMED} more" if ids[_MOST_NAMED:] else ""
            raise errors.FailedPreconditionError(
                f"The cluster of {name} still runs {', '.join(ids[:_MOST_NAMED])}{more}. "
                f"Wait, or use `gpufleet cancel`, before you {purpose}."
            )

    def _change(self, name: str, report: Report, expected: Expected) -> Change:
        members = (instance for instance in self._store.cache if instance.fleet == name)
        return expected.imposed(ClusterNodes(self._store, name).change_for(report), members)

    async def _take_in(self, change: Change) -> None:
        fleets = [record for record in change.records if isinstance(record, Fleet)]
        for fleet in fleets:
            # Unless the follower itself has saved its status, the fleet was applied or removed.
            if fleet.name in self._followed and fleet is not self._followed[fleet.name][0].saved_fleet:
                self._stop(fleet.name)
        if fleets:
            await self._follow_own()

    async def _follow_own(self) -> None:
        for name, fleet in self._fleets.items():
            if not self._store.replica.covers(name):
                self._stop(name)
            elif fleet.HasField("kubernetes") and name not in self._followed:
                self._start(name, self._loaded.get(name) or _mirror(fleet.kubernetes))

    def _start(self, name: str, mirror: Mirror) -> None:
        nodes = ClusterNodes(self._store, name)
        # An empty context, as the task outlives the request that started it.
        task = contextvars.Context().run(lifecycle.spawn, nodes.follow(mirror))
        self._followed[name] = nodes, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _stop(self, name: str) -> None:
        """It does not wait, as it may be that very task which has brought the news."""
        if followed := self._followed.pop(name, None):
            followed[1].cancel()


def _mirror(cluster: KubernetesCluster) -> Mirror:
    return Mirror(cluster, parse_tolerations(cluster.tolerations))


def _checked(cluster: KubernetesCluster) -> KubernetesCluster:
    for field, value in cluster.ListFields():
        if isinstance(value, str) and (len(value) > _MAX_SETTING or not value.isprintable()):
            raise errors.InvalidArgumentError(
                f"{field.name} must be one line of up to {_MAX_SETTING} characters."
            )
    if cluster.kubeconfig and not PurePath(cluster.kubeconfig).is_absolute():
        raise errors.InvalidArgumentError("kubeconfig must be an absolute path on the inventory's machine.")
    if cluster.namespace and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", cluster.namespace):
        raise errors.InvalidArgumentError(
            f"{errors.quoted(cluster.namespace)} is not a valid namespace. Use up to 63 lower-case letters, "
            "digits and dashes, with no dash at either end."
        )
    return cluster


def _place_of_jobs(fleet: Fleet) -> tuple[str, ...]:
    return fleet.kubernetes.kubeconfig, fleet.kubernetes.context, fleet.kubernetes.namespace


async def _first_report(mirror: Mirror, cluster: KubernetesCluster) -> Report:
    try:
        await mirror.load()
        if cluster.namespace:
            async with contextlib.aclosing(await connect(cluster)) as client:
                await Namespace(client, cluster, "").check_rights()
    except errors.InvalidArgumentError:
        raise
    except errors.GpufleetError as error:
        # Under its own code, the cluster's refusal would pass for the inventory's.
        return Report(failure=str(error))
    return await mirror.next_report()
