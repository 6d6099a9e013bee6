"""The inventory's choice of host, and the commands."""

import asyncio
import json
import re
import subprocess

import grpc
import pytest

from gpufleet.common.v1.allocation_pb2 import Allocation
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.inventory.v1 import allocation_service_pb2 as api
from gpufleet.inventory.v1.allocation_service_pb2_grpc import AllocationServiceStub
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet.shim.v1 import workload_service_pb2 as workload
from gpufleet_inventory.hosts import capabilities
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_rpc.errors import FailedPreconditionError
from tests.support.allocations import add_host as add_host
from tests.support.allocations import allocate, host
from tests.support.services import Peer, online, refused


class Scripted(Peer):
    """A shim with one small GPU, so that it is the first choice. It answers Allocate as it is told."""

    def __init__(self, answer):
        info = InstanceInfo(accelerators=host(["T4"]).info.accelerators, capabilities=["allocate"])
        super().__init__(["watch"], info)
        self.answer, self.asked = answer, []

    def service(self, details):
        is_allocate = details.method.endswith("/Allocate")
        return (
            grpc.unary_unary_rpc_method_handler(self._allocate) if is_allocate else super().service(details)
        )

    async def _allocate(self, data, context):
        self.asked.append(workload.AllocateRequest.FromString(data).allocation_id)
        if self.answer != "OK":
            await context.abort(grpc.StatusCode[self.answer], "scripted")
        return workload.AllocateResponse(allocation=Allocation(id=self.asked[-1])).SerializeToString()

    async def add_to(self, services, inventory):
        server = grpc.aio.server(handlers=[self])
        address = UnixAddress(services.folder / "scripted.sock")
        with address.target() as target:
            server.add_insecure_port(target)
        await server.start()
        (await services._own_stack()).push_async_callback(server.stop, None)
        await inventory.add(address, "scripted")
        await inventory.when("scripted", online)
        return self


async def test_whole_hosts_stay_free_for_large_requests(inventory, add_host):
    for name in "ab":
        await add_host(name)
    small = [await allocate(inventory, spec) for spec in ("1", "2", "4")]
    assert {each.instance for each in small} == {"a"}
    assert (await allocate(inventory, "8")).instance == "b"
    async with refused("RESOURCE_EXHAUSTED", f"4 held by allocation {small[2].id}"):
        await allocate(inventory, "2")


async def test_several_gpus_go_where_they_are_best_joined_and_one_where_it_is_smallest(inventory, add_host):
    await add_host("pcie", model="L40S", count=4)
    await add_host("nvlink", count=4)
    assert [(await allocate(inventory, spec)).instance for spec in ("1", "2")] == ["pcie", "nvlink"]


async def test_many_at_once_share_nothing_and_one_request_id_is_one_allocation(inventory, add_host):
    for name in "ab":
        await add_host(name, count=4)
    made = await asyncio.gather(*(allocate(inventory, "1", request_id=f"r{n // 2}") for n in range(16)))
    assert made[::2] == made[1::2]
    assert len({each.accelerator_ids[0] for each in made}) == 8
    async with refused("INVALID_ARGUMENT", "another request"):
        await allocate(inventory, "2", request_id="r0")


async def test_a_definite_refusal_moves_on_to_the_next_host(services, inventory, add_host):
    scripted = await Scripted("RESOURCE_EXHAUSTED").add_to(services, inventory)
    await add_host("real", count=1)
    assert ((await allocate(inventory, "1")).instance, len(scripted.asked)) == ("real", 1)


@pytest.mark.parametrize("silence", ["DEADLINE_EXCEEDED", "UNAVAILABLE"])
async def test_after_a_timeout_only_the_same_shim_is_asked(
    services, inventory, add_host, monkeypatch, silence
):
    monkeypatch.setattr("gpufleet_inventory.scheduling.shim_calls.RETRY_SECONDS", 0.3)
    monkeypatch.setattr("gpufleet_inventory.store.instance_cache._CATCH_UP_SECONDS", 0)
    scripted = await Scripted(silence).add_to(services, inventory)
    await add_host("real", count=1)
    async with refused("DEADLINE_EXCEEDED", "request id r1"):
        await allocate(inventory, "1", request_id="r1")
    await inventory.stop()
    inventory, scripted.answer = await services.inventory(), "OK"
    made = await allocate(inventory, "1", request_id="r1")
    assert (made.instance, set(scripted.asked), len(scripted.asked) > 1) == ("scripted", {made.id}, True)
    assert not (await inventory.get("real")).usage.allocations


async def test_a_host_that_cannot_be_asked_is_named_with_the_fix(services, inventory, add_host):
    await add_host("plain", over_tcp=True, model="T4", count=1)
    older = await services.peer("watch", info=host(["L4"]).info)
    await inventory.add(older.address, "old")
    await inventory.when("old", online)
    for spec, name, words in (
        ("T4", "plain", "plain is reached over plain TCP"),
        ("L4", "old", "on old is too old"),
    ):
        async with refused("RESOURCE_EXHAUSTED", words):
            await allocate(inventory, spec)
        async with refused("FAILED_PRECONDITION", words):
            await allocate(inventory, spec, instance=name)
    assert "Allocate" not in older.calls
    node = Instance(name="node", status=INSTANCE_STATUS_ONLINE, kubernetes={"name": "n"})
    for capability, remedy in (("allocate", "a pod"), ("cordon", "`kubectl cordon`")):
        with pytest.raises(FailedPreconditionError, match=f"left to Kubernetes. Use {remedy}"):
            capabilities.require(node, capability)


async def test_old_request_ids_go_unless_they_are_held(inventory, add_host, run, monkeypatch):
    await add_host("a", count=4)
    held, released = [await allocate(inventory, "1", request_id=name) for name in ("held", "released")]
    await run("release", released.id)
    monkeypatch.setattr("gpufleet_inventory.store.receipts.RECEIPT_SECONDS", -5)
    await allocate(inventory, "1")
    assert await allocate(inventory, "1", request_id="held") == held
    await run("release", released.id, status=1)


async def test_the_commands(add_host, run):
    await add_host("a")
    printed = (await run("allocate", "--gpu", "h100:2", "--owner", "ada", "--expires", "1h30m")).stdout
    script = f'{printed}\necho "$GPUFLEET_ALLOCATION $CUDA_VISIBLE_DEVICES"'
    name, visible = (
        await asyncio.to_thread(subprocess.check_output, ["sh", "-ec", script], text=True)
    ).split()
    [made] = json.loads((await run("allocations", "-o", "json")).stdout)["allocations"]
    assert (made["id"], made["instance"], made["accelerator_ids"]) == (name, "a", visible.split(","))
    await run("host", "cordon", "a", "--gpu", "7", "--reason", "fan")
    assert "1 cordoned, 2/8 busy" in (await run("fleet")).stdout
    shown = (await run("host", "show", "a")).stdout
    assert re.findall(r"(?m)^(\d) +(allocation.*|cordon.*)$", shown) == [
        ("0", f"allocation {name} (ada)"),
        ("1", f"allocation {name} (ada)"),
        ("7", "cordon: fan"),
    ]
    assert json.loads((await run("offer", "-o", "json")).stdout)["offers"][0]["available"] == 5
    await run("host", "cordon", "a", "--reason", "moving")
    for status, words, arguments in [
        (1, "moving", ("allocate", "--gpu", "1")),
        (1, "moving", ("allocate", "--gpu", "1", "--host", "a")),
        (1, "no instance named", ("allocate", "--gpu", "1", "--host", "b")),
        (1, "No instance has 'GPU-x'", ("allocate", "--gpu-id", "GPU-x")),
        (1, "no accelerator 'GPU-x'", ("host", "cordon", "a", "--gpu", "GPU-x")),
        (1, "no allocation", ("release", "alloc-0")),
        (1, "--force", ("host", "rm", "a")),
        (2, "--gpu SPEC", ("allocate",)),
        (2, "character", ("allocate", "--gpu", "H100::2")),
        (2, "like 90s", ("allocate", "--gpu", "1", "--expires", "soon")),
    ]:
        assert words in (await run(*arguments, status=status)).stderr
    await run("host", "uncordon", "a")
    await run("host", "uncordon", "a", "--gpu", "7")
    for _repeat in range(2):
        await run("release", name)
    assert "at least one" in (await run("allocate", "--gpu", "0", status=2)).stderr
    everything = ("allocate", "--gpu", "all", "--request-id", "once")
    made = json.loads((await run(*everything, "-o", "json")).stdout)
    assert len(made["accelerator_ids"]) == 8
    await run("release", made["id"])
    repeated = await run(*everything, status=1)
    assert (repeated.stdout, f"{made['id']}, which was released" in repeated.stderr) == ("false\n", True)


async def test_an_allocation_is_released_on_a_host_that_was_removed_and_added_again(inventory, add_host):
    shim, made = await add_host("a", count=1), await allocate(inventory, "1")
    await inventory.remove("a", force=True)
    await inventory.add(f"unix:{shim.state_dir}/shim.sock")
    await inventory.when("a", online)
    stub = AllocationServiceStub(inventory.channel)
    await stub.Release(api.ReleaseRequest(id=made.id), metadata=inventory.admin)
    assert not (await inventory.get("a")).usage.allocations


async def test_a_sound_gpu_on_any_host_goes_before_a_slowed_one(inventory, add_host):
    await add_host("small", model="T4", count=1, readings={0: {"clocks_event_reasons.hw_slowdown": "Active"}})
    await add_host("large", count=1)
    await allocate(inventory, "1")
    await inventory.when("large", lambda now: now.usage.allocations)
    assert not (await inventory.get("small")).usage.allocations
    await allocate(inventory, "1")
    await inventory.when("small", lambda now: now.usage.allocations)
