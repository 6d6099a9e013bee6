"""A real inventory, and real shims over simulated GPUs, each with a real engine."""

import asyncio
import contextlib
import textwrap

import pytest

import gpufleet_compose
from gpufleet.client import Client
from gpufleet.common.v1.project_pb2 import Action
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE
from gpufleet_sim.amd import add_amd
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.containers import make_nodes
from tests.support.docker import private_engine

_IDLE = "image: busybox, command: [sh, -c, 'echo hi; sleep 600'], stop_signal: SIGKILL"


@pytest.fixture(scope="module")
def engines():
    """By host name, each started when it is first needed."""
    with contextlib.ExitStack() as stack:

        class Engines(dict):
            def __missing__(self, name):
                self[name] = stack.enter_context(private_engine(nvidia_hook=name != "no-toolkit"))
                return self[name]

        yield Engines()


@pytest.fixture
async def fleet(services, inventory, shell, engines, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.scheduling.shim_calls.RETRY_SECONDS", 0)
    rig = Rig(services, shell, engines)
    rig.use(inventory)
    shell.environment["DOCKER_CONFIG"] = str(shell.folder / "docker")
    yield rig
    for shim in rig.shims.values():
        await shim.stop()
    for engine in engines.values():
        await asyncio.to_thread(engine.clear)


def compose(**keys):
    """A file of services that say hi, idle and stop at once, each with its further keys."""
    return "services:\n" + "".join(f"  {name}: {{{_IDLE}, {each}}}\n" for name, each in keys.items())


def simulated_root(folder, name, gpus, amd_gpus=0):
    tree = Tree(folder / name)
    tree.add_host(name)
    if gpus or not amd_gpus:
        add_nvidia(tree, count=gpus)
    if amd_gpus:
        add_amd(tree, model="MI210", count=amd_gpus, tool=False)
        make_nodes(tree)
    return tree


def actions(replies):
    """Of the last plan."""
    *_, plan = (each.plan for each in replies if each.HasField("plan"))
    return [
        f"{Action.Name(step.action)[7:].lower()} {step.container.name} on {step.container.instance}"
        for step in plan.steps
    ]


class Rig:
    def __init__(self, services, shell, engines):
        self.services, self.shell, self.engines = services, shell, engines
        self.shims, self._settings = {}, {}

    def use(self, inventory):
        self.inventory = inventory
        self.shell.environment["GPUFLEET_SERVER"] = str(inventory.address)

    async def host(self, name, gpus=2, docker_host=None, amd_gpus=0):
        docker_host = docker_host or (await asyncio.to_thread(self.engines.__getitem__, name)).url
        self._settings[name] = simulated_root(self.services.folder, name, gpus, amd_gpus), docker_host
        await self.start(name, is_new=True)

    async def start(self, name, is_new=False, docker_host=None):
        tree, usual = self._settings[name]
        docker_host = docker_host or usual
        self.shims[name] = await self.services.shim(tree, refresh=60, docker_host=docker_host)
        if is_new:
            await self.inventory.add(f"unix:{self.shims[name].state_dir}/shim.sock", name)
        await self.inventory.when(name, lambda each: each.status == INSTANCE_STATUS_ONLINE)

    async def stop(self, name):
        await self.shims.pop(name).stop()
        await self.inventory.when(name, lambda each: each.status == INSTANCE_STATUS_UNREACHABLE)

    def file(self, text):
        path = self.shell.folder / "compose.yaml"
        path.write_text(f"name: app\n{textwrap.dedent(text)}")
        return path

    def project(self, text):
        return gpufleet_compose.load([self.file(text)], environment={}).project

    def client(self, token=""):
        return Client(str(self.inventory.address), token=token, state_dir=self.inventory.state_dir)

    async def call(self, method, *arguments, token="", **options):
        def call():
            with self.client(token) as client:
                result = getattr(client, method)(*arguments, **options)
                return list(result) if hasattr(result, "__next__") else result

        return await asyncio.to_thread(call)

    async def deploy(self, text, **options):
        return await self.call("deploy_project", self.project(text), **options)

    async def containers(self):
        return {each.name: each for each in await self.call("list_containers")}

    async def places(self):
        return {name: each.instance for name, each in (await self.containers()).items()}

    async def held(self):
        instances = await self.call("list_instances")
        return {use.accelerator_id for each in instances for use in each.usage.accelerators if use.holders}

    async def is_empty(self):
        return not await self.held() and not any(engine.names() for engine in self.engines.values())

    async def run(self, *arguments, **options):
        return await asyncio.to_thread(self.shell.run, *arguments, **options)

    async def json(self, *arguments):
        return await asyncio.to_thread(self.shell.json, *arguments)
