"""A small fleet of real processes, and one round of all that its users and hosts do."""

import itertools
import socket
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import httpx

from benchmarks import heap
from benchmarks.harness import ANY_PORT, Bench, Started, wait_until
from gpufleet.client import Client
from gpufleet.errors import FailedPreconditionError, ResourceExhaustedError
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet_inventory.store.instance_cache import REMEMBERED_REMOVALS
from gpufleet_rpc import keys
from gpufleet_rpc.shim_identity import ShimIdentity
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree

_DRIVERS = ("570.172.08", "575.57.08", "580.82.07")
_PAGES = (
    "/v1/instances",
    "/v1/offers",
    "/v1/drivers",
    "/v1/events",
    "/v1/instances/joined/readings",
    "/metrics",
)
_RESTART_EVERY_ROUNDS = 15


class Churn:
    def __init__(self, bench: Bench, database_url: str | None) -> None:
        """With a database there are two replicas."""
        self._bench, self._state_dir = bench, bench.folder / "state"
        self._turns = itertools.count()
        self.allocations_made = 0
        database = ("--database", database_url) if database_url else ()
        names = ("replica a", "replica b") if database_url else ("inventory",)
        # Those that last the whole time.
        self.processes = {name: self._start("inventory", *database) for name in names}
        self._servers = [service.said for service in self.processes.values()]
        self.processes["gateway"] = self._start("gateway", "--server", self._servers[0])
        self._trees = {name: Tree(bench.folder / name) for name in ("joined", "local", "restarting")}
        for name, tree in self._trees.items():
            tree.add_host(name)
            add_nvidia(tree)
        with self._client() as client:
            self._start_hosts(client)

    def fill_removals(self) -> None:
        """Rounds would take two hours for it. One replica adds and the other removes, so both see each."""
        with self._client(self._servers[0]) as first, self._client(self._servers[-1]) as last:
            for _ in range(REMEMBERED_REMOVALS):
                first.add_instance(f"unix:{self._bench.folder}/none.sock", name="brief", simulated=True)
                last.remove_instance("brief")

    def play_round(self, number: int) -> None:
        with self._client() as client, closing(client.watch_instances()) as watch:
            next(watch)
            self._allocate(client, number)
            self._browse(number)
            self._change_hosts(client, number)
            client.create_token(f"token-{number}")
            client.revoke_token(f"token-{number}")
            next(watch)

    def _start_hosts(self, client: Client) -> None:
        identity = ShimIdentity(self._bench.folder / "joined-state")
        self._request = keys.certificate_request(keys.load_or_make(identity.tls.key), identity.shim_id())
        # Its own address comes later, as it cannot listen without a certificate.
        with socket.create_server(("127.0.0.1", 0)) as nobody:
            joined = client.join_instance(
                f"127.0.0.1:{nobody.getsockname()[1]}", self._request, name="joined"
            )
        identity.complete_join(joined.certificates)
        self._joined_id = joined.instance.id
        self.processes["shim over TLS"] = self._shim("joined", "--tls")
        self.processes["shim on a socket"] = self._shim("local")
        self._restarting = self._shim("restarting")
        self._join_again(client)
        for name in ("local", "restarting"):
            self._add(client, name)

    def _allocate(self, client: Client, number: int) -> None:
        host = ("joined", "local")[number % 2]
        wait_until(lambda: client.get_instance(host).status == INSTANCE_STATUS_ONLINE)
        try:
            made = client.allocate("2", instance=host, lifetime=timedelta(seconds=5))
        except (FailedPreconditionError, ResourceExhaustedError):
            # Its driver is being changed.
            return
        self.allocations_made += 1
        # The others expire.
        if number % 3:
            client.release(made.id)
        client.cordon(host, accelerator_id="7")
        client.uncordon(host, accelerator_id="7")

    def _change_hosts(self, client: Client, number: int) -> None:
        add_nvidia(self._trees[("joined", "local")[number % 2]], driver=_DRIVERS[number % 3])
        self._add(client, f"absent-{number}")
        if number:
            client.remove_instance(f"absent-{number - 1}")
        if number % 2:
            client.remove_instance("local", force=True)
            self._add(client, "local")
        else:
            self._join_again(client)
        if number % _RESTART_EVERY_ROUNDS == 0:
            self._restarting.kill()
            self._restarting = self._shim("restarting")

    def _browse(self, number: int) -> None:
        with httpx.Client(
            base_url=f"http://{self.processes['gateway'].said}", trust_env=False, verify=False, timeout=60
        ) as http:
            for page in _PAGES[number % 2 :: 2]:
                # A host that has just joined again has no readings yet.
                excused = (503,) if page.endswith("/readings") else ()
                if (reply := http.get(page)).status_code not in (200, *excused):
                    raise RuntimeError(reply.text)
            with http.stream("GET", ("/v1/instances:watch", "/v1/events:watch")[number % 2]) as watch:
                watch.raise_for_status()

    def _join_again(self, client: Client) -> None:
        client.join_instance(self.processes["shim over TLS"].said, self._request, instance_id=self._joined_id)

    def _add(self, client: Client, name: str) -> None:
        client.add_instance(f"unix:{self._bench.folder}/{name}-state/shim.sock", name=name)

    def _shim(self, name: str, *options: str) -> Started:
        places = ("--root", self._trees[name].root, "--state-dir", self._bench.folder / f"{name}-state")
        return self._start("shim", "--refresh", "10", *places, *options)

    def _start(self, service: str, *options: str | Path) -> Started:
        return self._bench.start(*heap.COMMAND, service, *ANY_PORT, *options)

    def _client(self, server: str = "") -> Client:
        server = server or self._servers[next(self._turns) // 2 % len(self._servers)]
        return Client(server, token="", state_dir=self._state_dir, timeout=60)
