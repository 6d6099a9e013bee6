"""The fleet that goes through faults. Each service is a process, with a clock, a disk and a network."""

import asyncio
import contextlib
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import httpx

from gpufleet.inventory.v1.inventory_service_pb2 import AddInstanceRequest, JoinInstanceRequest
from gpufleet.inventory.v1.inventory_service_pb2_grpc import InventoryServiceStub
from gpufleet.shim.v1.instance_info_service_pb2 import WatchInstanceInfoRequest
from gpufleet.shim.v1.instance_info_service_pb2_grpc import InstanceInfoServiceStub
from gpufleet_rpc import channels, keys
from gpufleet_rpc.addresses import UnixAddress, parse_address
from gpufleet_rpc.shim_identity import ShimIdentity
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support import needs
from tests.support.faults.disks import small_disk
from tests.support.faults.evidence import Evidence
from tests.support.faults.relay import Relay
from tests.support.ports import free_address
from tests.support.postgres import Postgres
from tests.support.processes import GPUFLEET, Process
from tests.support.waiting import eventually

GPUS = 8
_FAKETIME = needs.TOOLS / "faketime/libfaketimeMT.so.1"
# Under libfaketime, Python's own `time.sleep` fails with EINVAL.
_SITECUSTOMIZE = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds)\n"


class Service:
    def __init__(self, name, shell, disk, *arguments):
        self.name, self.disk, self.address = name, disk, free_address()
        # Every process that it has been, the present one last.
        self.lives = []
        self.is_up = False
        self._prefix = shell.folder / name
        self._command = [
            *disk.enter,
            GPUFLEET,
            *arguments,
            "--listen",
            self.address,
            "--state-dir",
            disk.folder,
        ]
        self._clock = self._prefix.with_suffix(".clock")
        (site := shell.folder / "site").mkdir(exist_ok=True)
        (site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self._environment = shell.environment | {
            "LD_PRELOAD": str(_FAKETIME),
            "PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])]),
            "FAKETIME_TIMESTAMP_FILE": str(self._clock),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            # Its guess about the C library would make every timed wait spin.
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }
        self.set_clock(0)

    def __str__(self):
        return self.name

    def pid(self):
        return self.lives[-1].popen.pid if self.is_up else None

    async def start(self):
        """Like a supervisor, it tries again if the service refuses to start, as without its database."""
        while not await self._try_to_start():
            assert "Traceback" not in self.lives[-1].stderr, self.lives[-1].stderr
            assert len(self.lives) < 30, self.lives[-1].stderr
            await asyncio.sleep(2)
        self.is_up = True

    def check_is_alive(self):
        assert self.lives[-1].popen.poll() is None, f"{self} ended by itself: {self.lives[-1].stderr[-2000:]}"

    def signal(self, number):
        self.check_is_alive()
        self.lives[-1].popen.send_signal(number)

    def kill(self):
        self.is_up = False
        for each in self.lives:
            if each.popen.returncode is None:
                each.stop(signal.SIGKILL)
                # What libfaketime removes on a clean exit.
                for name in ("faketime_shm", "sem.faketime_sem"):
                    Path(f"/dev/shm/{name}_{each.popen.pid}").unlink(missing_ok=True)

    def set_clock(self, seconds_ahead):
        draft = self._clock.with_suffix(".draft")
        draft.write_text(f"{seconds_ahead:+}\n")
        draft.replace(self._clock)

    async def _try_to_start(self):
        prefix = self._prefix.with_name(f"{self.name}-{len(self.lives)}")
        self.lives.append(process := Process(self._command, self._environment, prefix))
        await eventually(lambda: '"listening"' in process.stderr or process.popen.poll() is not None)
        return process.popen.poll() is None


@dataclass
class Host:
    name: str
    tree: Tree
    shim: Service
    relay: Relay

    async def report(self):
        """From the shim's own socket, past every relay."""
        async with channels.connect(UnixAddress(self.shim.disk.outside / "shim.sock")) as channel:
            call = InstanceInfoServiceStub(channel).WatchInstanceInfo(WatchInstanceInfoRequest(), timeout=2)
            return await call.read()


class Fleet:
    """Two hosts, one rogue shim and a gateway, with an inventory on SQLite or two replicas on PostgreSQL."""

    def __init__(self, shell, stack):
        if not _FAKETIME.exists():
            needs.missing("libfaketime: run `make tools`")
        self.folder, self._shell, self._stack = shell.folder, shell, stack
        self.evidence = stack.enter_context(contextlib.closing(Evidence(self.folder / "evidence")))
        self.postgres, self.database_relays, self.services = None, [], []

    async def start(self, database, rogue):
        disk = self._disk("state")
        if database == "sqlite":
            self.replicas = [self._service("inventory", disk, "inventory")]
        else:
            self.postgres = self._stack.enter_context(contextlib.closing(Postgres()))
            url = self.postgres.new_database()
            self.replicas = [await self._replica(f"replica-{each}", disk, url) for each in "ab"]
        self.gateway = self._service("gateway", disk, "gateway", "--server", self.replicas[0].address)
        await asyncio.gather(*(each.start() for each in self.services))
        self.admin = (("authorization", f"Bearer {(disk.outside / 'admin.token').read_text().strip()}"),)
        self.channels = [
            await self._stack.enter_async_context(channels.connect(parse_address(each.address)))
            for each in self.replicas
        ]
        self.http = await self._stack.enter_async_context(
            httpx.AsyncClient(base_url=f"http://{self.gateway.address}", headers=self.admin, trust_env=False)
        )
        self.hosts = await asyncio.gather(*(self._host(f"host-{each}") for each in "ab"))
        self.rogue = rogue
        request = AddInstanceRequest(address=str(rogue.address), name="rogue")
        await InventoryServiceStub(self.channels[0]).AddInstance(request, metadata=self.admin)

    async def _replica(self, name, disk, url):
        self.database_relays.append(
            relay := await self._relay(f"between {name} and the database", self.postgres.address)
        )
        return self._service(
            name, disk, "inventory", "--database", url.replace(self.postgres.address, relay.address)
        )

    async def _host(self, name):
        tree, disk = Tree(self.folder / f"{name}-root"), self._disk(f"{name}-state")
        tree.add_host(name)
        add_nvidia(tree, count=GPUS)
        flags = ("--tls", "--processes", "--root", tree.root, "--refresh", "2")
        shim = self._service(name, disk, "shim", *flags)
        relay, identity = await self._relay(f"to {name}", shim.address), ShimIdentity(disk.outside)
        request = JoinInstanceRequest(
            address=relay.address,
            name=name,
            certificate_request=keys.certificate_request(
                keys.load_or_make(identity.tls.key), identity.shim_id()
            ),
        )
        joined = await InventoryServiceStub(self.channels[0]).JoinInstance(request, metadata=self.admin)
        identity.complete_join(joined.certificates)
        await shim.start()
        return Host(name, tree, shim, relay)

    def _service(self, name, disk, *arguments):
        self.services.append(service := Service(name, self._shell, disk, *arguments))
        self._stack.callback(service.kill)
        return service

    def _disk(self, name):
        return self._stack.enter_context(small_disk(self.folder / name))

    async def _relay(self, name, target):
        return await self._stack.enter_async_context(Relay(name, target).running())
