"""Keeps a copy of a cluster's nodes and of what its pods hold, and tells what has changed."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet_kubernetes import nodes, pods
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.pods import Claim
from gpufleet_rpc import errors, lifecycle, logs

if TYPE_CHECKING:
    from gpufleet_kubernetes.api import Api

LONGEST_RETRY_SECONDS = 10.0
_SHORTEST_RETRY_SECONDS = 0.2
_CONNECT_SECONDS = 20.0
_HOLDING_PODS = {
    "fieldSelector": ",".join(
        ["spec.nodeName!=", *(f"status.phase!={each}" for each in pods.FINISHED_PHASES)]
    )
}

log = logs.logger("inventory")


@dataclass(frozen=True)
class Report:
    # By node name. None is a node that is gone.
    nodes: dict[str, Instance | None] = field(default_factory=dict)
    # Whether every node that is not named is gone too.
    is_complete: bool = False
    # Why the cluster cannot be followed. Nothing new is then known of its nodes.
    failure: str | None = None


class Mirror:
    def __init__(self, cluster: KubernetesCluster) -> None:
        self.failure: str | None = None
        self._cluster = cluster
        self._selectors = {"labelSelector": cluster.selector}
        self._nodes: dict[str, Object] = {}
        self._claims: dict[str, Claim] = {}
        self._pods_refusal = ""
        # The versions to watch from. None calls for a list.
        self._nodes_version: str | None = None
        self._pods_version: str | None = None
        self._is_watching = False
        self._changed_nodes: set[str] = set()
        self._all_changed = False
        self._has_news = asyncio.Event()

    async def load(self) -> None:
        """Lists once, and raises what goes wrong."""
        async with self._connect() as api:
            await self._list(api)

    async def follow(self) -> None:
        """Until cancelled."""
        pause = _SHORTEST_RETRY_SECONDS
        while True:
            started, self._is_watching = time.monotonic(), False
            failure = await self._attempt()
            # The cluster may come back restored from a backup, with versions that mean something else.
            self._nodes_version = self._pods_version = None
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
        names, self._changed_nodes = self._nodes.keys() if is_complete else self._changed_nodes, set()
        changed = {name: self._nodes.get(name) for name in names}
        claims = list(self._claims.values())
        return Report(await asyncio.to_thread(_instances, changed, claims, self._pods_refusal), is_complete)

    async def _attempt(self) -> str:
        """Returns why it has ended."""
        try:
            async with self._connect() as api:
                if self._nodes_version is None:
                    await self._list(api)
                watches = [asyncio.create_task(each(api)) for each in (self._watch_nodes, self._watch_pods)]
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

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator["Api"]:
        def connect() -> "Api":
            from gpufleet_kubernetes import kubeconfig

            return kubeconfig.connect(self._cluster)

        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                api = await lifecycle.in_daemon_thread(connect)
        except TimeoutError:
            raise errors.UnavailableError("The kubeconfig, or a file that it names, does not open.") from None
        async with contextlib.aclosing(api):
            yield api

    async def _list(self, api: "Api") -> None:
        """Pods first, so that no busy node is ever reported as idle."""
        try:
            await self._list_pods(api)
        except errors.PermissionDeniedError as error:
            self._pods_refusal = str(error)
        await self._list_nodes(api)

    async def _list_nodes(self, api: "Api") -> None:
        self._nodes, self._nodes_version = await api.list("nodes", self._selectors, nodes.essentials)
        self._note_all()

    async def _list_pods(self, api: "Api") -> str:
        self._claims, self._pods_version = await api.list("pods", _HOLDING_PODS, pods.claim_of)
        return self._pods_version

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

    async def _watch_pods(self, api: "Api") -> None:
        while True:
            try:
                if (version := self._pods_version) is None:
                    version = await self._list_pods(api)
                    self._note_all()
                async for name, pod in api.watch("pods", _HOLDING_PODS, version, self._set_pods_refusal):
                    self._set_claim(name, pods.claim_of(pod) if pod else None)
                await asyncio.sleep(_SHORTEST_RETRY_SECONDS)
            except errors.PermissionDeniedError as error:
                self._set_pods_refusal(str(error))
                await asyncio.sleep(LONGEST_RETRY_SECONDS)
            self._pods_version = None

    def _set_claim(self, pod: str, claim: Claim | None) -> None:
        before = self._claims.pop(pod, None)
        if claim:
            self._claims[pod] = claim
        for each in (before, claim):
            if each and before != claim and each.node in self._nodes:
                self._note(each.node)

    def _set_failure(self, failure: str | None) -> None:
        if failure != self.failure:
            self.failure = failure
            self._note_all()

    def _set_pods_refusal(self, refusal: str = "") -> None:
        if refusal != self._pods_refusal:
            self._pods_refusal = refusal
            self._note_all()

    def _note(self, node: str) -> None:
        self._changed_nodes.add(node)
        self._has_news.set()

    def _note_all(self) -> None:
        self._all_changed = True
        self._has_news.set()


def _instances(
    changed: dict[str, Object | None], claims: list[Claim], pods_refusal: str
) -> dict[str, Instance | None]:
    by_node = defaultdict(list)
    for claim in claims:
        by_node[claim.node].append(claim)
    return {
        name: nodes.to_instance(node, None if pods_refusal else by_node[name], why_unknown=pods_refusal)
        if node
        else None
        for name, node in changed.items()
    }
