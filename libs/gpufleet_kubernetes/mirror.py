"""Keeps a local copy of a cluster's nodes, devices and pods, and reports what changes."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet_kubernetes import dra, nodes, pods, slices
from gpufleet_kubernetes.connection import connect
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.pods import Claim
from gpufleet_kubernetes.slices import Slice
from gpufleet_kubernetes.watched import Watched
from gpufleet_rpc import errors, lifecycle, logs

if TYPE_CHECKING:
    from gpufleet_kubernetes.api import Api

LONGEST_RETRY_SECONDS = 10.0
_SHORTEST_RETRY_SECONDS = 0.2
# Many clusters will never have DRA, or grant it, so it is asked for this many times less often than pods.
_DRA_RETRY_FACTOR = 6
_HOLDING_PODS = {
    "fieldSelector": ",".join(
        ["spec.nodeName!=", *(f"status.phase!={phase}" for phase in pods.FINISHED_PHASES)]
    )
}

log = logs.logger("inventory")


@dataclass(frozen=True)
class Report:
    """The nodes that have changed since the last report, or why the cluster cannot be watched."""

    # By node name. None is a node that is gone.
    nodes: dict[str, Instance | None] = field(default_factory=dict)
    # Whether every node that is not named is gone too.
    is_complete: bool = False
    # Why the cluster cannot be followed. Nothing new is then known of its nodes.
    failure: str | None = None


class Mirror:
    """Lists and watches one cluster, and reports its changed nodes as instances."""

    def __init__(self, cluster: KubernetesCluster, tolerated: Container[str] = ()) -> None:
        self.failure: str | None = None
        self._cluster = cluster
        self._selectors = {"labelSelector": cluster.selector}
        self._nodes: dict[str, Object] = {}
        self._tolerated = tolerated
        self._pods = Watched[Claim]("pods", pods.claim_of, self._note_node_of, _HOLDING_PODS)
        self._slices = Watched[Slice]("resourceslices", slices.slice_of, self._note_node_of)
        self._resource_claims = Watched("resourceclaims", dra.claim_of, self._note_resource_claim)
        # The version to watch from. None calls for a list of everything.
        self._nodes_version: str | None = None
        self._is_watching = False
        self._changed_nodes: set[str] = set()
        self._changed_pools: set[tuple[str, str]] = set()
        self._all_changed = False
        self._has_news = asyncio.Event()

    async def load(self) -> None:
        """Lists once, and raises what goes wrong."""
        async with contextlib.aclosing(await connect(self._cluster)) as api:
            await self._list(api)

    async def follow(self) -> None:
        """Until cancelled."""
        pause = _SHORTEST_RETRY_SECONDS
        while True:
            started, self._is_watching = time.monotonic(), False
            failure = await self._attempt()
            # The cluster may come back restored from a backup, with versions that mean something else.
            self._nodes_version = None
            # When a watch that worked has ended, only a fresh attempt can show that the cluster is gone.
            if not self._is_watching:
                self._set_failure(failure)
            elif time.monotonic() - started > LONGEST_RETRY_SECONDS:
                pause = _SHORTEST_RETRY_SECONDS
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    async def next_report(self) -> Report:
        """Waits for a change, and tells all since the last report."""
        await self._has_news.wait()
        self._has_news.clear()
        if self.failure:
            return Report(failure=self.failure)
        is_complete, self._all_changed = self._all_changed, False
        pools, self._changed_pools = self._changed_pools, set()
        claims, resource_claims = self._pods.snapshot(), self._resource_claims.snapshot()
        why_no_pods, why_no_claims = self._pods.refusal, self._resource_claims.refusal
        all_slices = self._slices.snapshot() or []
        self._changed_nodes |= {
            resource_slice.node
            for resource_slice in all_slices
            if (resource_slice.driver, resource_slice.pool) in pools
        }
        names, self._changed_nodes = self._nodes.keys() if is_complete else self._changed_nodes, set()
        changed = {name: self._nodes.get(name) for name in names}

        def instances() -> dict[str, Instance | None]:
            published = dra.by_node(changed, all_slices, resource_claims, why_no_claims)
            by_node = defaultdict(list)
            for claim in claims or ():
                by_node[claim.node].append(claim)
            return {
                name: nodes.to_instance(
                    node,
                    None if claims is None else by_node[name],
                    why_unknown=why_no_pods,
                    published=published.get(name),
                    tolerated=self._tolerated,
                )
                if node
                else None
                for name, node in changed.items()
            }

        return Report(await asyncio.to_thread(instances), is_complete)

    async def _attempt(self) -> str:
        """Returns why it has ended."""
        try:
            async with contextlib.aclosing(await connect(self._cluster)) as api:
                if self._nodes_version is None:
                    await self._list(api)
                watches = [
                    asyncio.create_task(watch)
                    for watch in (
                        self._watch_nodes(api),
                        self._pods.follow(api, LONGEST_RETRY_SECONDS),
                        self._slices.follow(api, LONGEST_RETRY_SECONDS * _DRA_RETRY_FACTOR),
                        self._resource_claims.follow(api, LONGEST_RETRY_SECONDS * _DRA_RETRY_FACTOR),
                    )
                ]
                try:
                    ended, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
                    ended.pop().result()
                finally:
                    await lifecycle.abort(*watches)
        except Exception as error:
            if isinstance(error, errors.GpufleetError):
                return str(error)
            # Its text is left out, as nobody knows whether it quotes a credential.
            log.error("following a cluster failed", error=type(error).__name__)
        return "Following the cluster failed in a way that gpufleet does not know."

    async def _list(self, api: "Api") -> None:
        """What holds devices comes first, so that no busy node is ever reported as idle."""
        for watched in (self._pods, self._resource_claims, self._slices):
            await watched.load(api)
        await self._list_nodes(api)

    async def _list_nodes(self, api: "Api") -> None:
        self._nodes, self._nodes_version = await api.list("nodes", self._selectors, nodes.essentials)
        self._note_all()

    async def _watch_nodes(self, api: "Api") -> None:
        def accepted() -> None:
            self._is_watching = True
            self._set_failure(None)

        while True:
            async for name, node in api.watch("nodes", self._selectors, self._nodes_version or "", accepted):
                if node is None:
                    self._nodes.pop(name, None)
                elif (kept := nodes.essentials(node)) != self._nodes.get(name):
                    self._nodes[name] = kept
                else:
                    continue
                self._note(name)
            await asyncio.sleep(_SHORTEST_RETRY_SECONDS)
            await self._list_nodes(api)

    def _note_node_of(self, item: Claim | Slice | None) -> None:
        if item is None:
            self._note_all()
        elif item.node in self._nodes:
            self._note(item.node)

    def _note_resource_claim(self, claim: dra.ResourceClaim | None) -> None:
        if claim is None:
            self._note_all()
        else:
            self._changed_pools |= {(driver, pool) for driver, pool, _ in claim.devices}
            self._has_news.set()

    def _set_failure(self, failure: str | None) -> None:
        if failure != self.failure:
            self.failure = failure
            self._note_all()

    def _note(self, node: str) -> None:
        self._changed_nodes.add(node)
        self._has_news.set()

    def _note_all(self) -> None:
        self._all_changed = True
        self._has_news.set()
