import asyncio
import gc
from contextlib import closing

import psutil
import pytest
from google.protobuf.unknown_fields import UnknownFieldSet
from structlog.testing import capture_logs

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_PENDING as PENDING
from gpufleet_accelerators.main_driver import main_driver
from gpufleet_sim.nvidia import add_nvidia
from tests.support.services import info_of, online, unknown_field, unreachable
from tests.support.waiting import eventually


def has_driver(version):
    return lambda instance: online(instance) and instance.gpu_driver.version == version


async def more_rounds(peer, rounds=3):
    peer.calls.clear()
    await eventually(lambda: peer.calls.count("WatchInstanceInfo") > rounds)


async def test_a_real_shims_driver_upgrade_shows_with_and_without_a_restart(services, inventory, tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=1, driver="535.261.03")
    shim = await services.shim(tree)
    assert (await inventory.add(shim.address)).name == "gpu-1"
    assert (await inventory.when("gpu-1", has_driver("535.261.03"))).health.accelerators
    add_nvidia(tree, count=1, driver="570.86.15")
    await inventory.when("gpu-1", has_driver("570.86.15"))
    await shim.stop()
    add_nvidia(tree, count=1, driver="580.82.07")
    await services.shim(tree, listen=shim.address)
    await inventory.when("gpu-1", has_driver("580.82.07"))


@pytest.mark.parametrize("serves", ["watch", "get"])
async def test_an_instance_with_no_driver_gets_one_when_its_shim_can_tell(services, inventory, serves):
    peer = await services.peer(serves, info=info_of(driver=None))
    await inventory.add(peer.address, "a")
    assert not (await inventory.when("a", online)).HasField("gpu_driver")
    peer.report(info_of(driver="570.86.15"))
    await inventory.when("a", has_driver("570.86.15"))


async def test_a_shim_that_can_be_watched_is_not_polled(services, inventory):
    peer, clock = await services.peer("watch", "get"), await services.peer("get")
    await inventory.add(peer.address, "a")
    await inventory.add(clock.address, "clock")
    await more_rounds(clock)
    assert peer.calls[peer.calls.index("WatchInstanceInfo") :] == ["WatchInstanceInfo"]


@pytest.mark.parametrize("serves", [(), ("no-health",)])
async def test_an_older_shim_is_online_and_quiet_until_it_is_upgraded(services, inventory, serves):
    peer = await services.peer(*serves)
    await inventory.add(peer.address, "old")
    before = await inventory.when("old", online)
    assert not any(map(before.HasField, ("gpu_driver", "info", "health")))
    with capture_logs() as logs:
        await more_rounds(peer)
    assert logs == []
    assert await inventory.get("old") == before
    peer.serves.add("watch")
    assert not (await inventory.when("old", has_driver("570.86.15"))).HasField("status_message")


async def test_a_downgraded_shim_leaves_no_outdated_driver(services, inventory):
    peer = await services.peer("get")
    await inventory.add(peer.address, "a")
    await inventory.when("a", has_driver("570.86.15"))
    peer.serves.clear()
    assert online(await inventory.when("a", lambda instance: not instance.HasField("gpu_driver")))


async def test_fields_of_a_newer_shim_survive_a_restart_and_count_as_changes(services, inventory):
    peer = await services.peer("watch")
    await inventory.add(peer.address, "new")
    await inventory.when("new", online)
    peer.report(InstanceInfo.FromString(info_of().SerializeToString() + unknown_field()))
    await inventory.when("new", lambda instance: len(UnknownFieldSet(instance.info)))
    await inventory.stop()
    await peer.stop()
    stored = await (await services.inventory()).get("new")
    assert [(field.field_number, field.data) for field in UnknownFieldSet(stored.info)] == [(999, 42)]


async def test_nothing_is_written_at_rest_or_by_a_restart(services, inventory, db):
    polled, watched = await services.peer("get"), await services.peer("watch")
    for name, peer in (("polled", polled), ("watched", watched)):
        await inventory.add(peer.address, name)
        await inventory.when(name, online)
    with db.counting_commits() as commits:
        before = commits()
        watched.report(info_of())
        await more_rounds(polled)
        assert commits() == before
        await inventory.stop()
        inventory = await services.inventory()
        before = commits()
        await more_rounds(polled)
        assert commits() == before
        watched.report(info_of(driver="580.82.07"))
        await inventory.when("watched", has_driver("580.82.07"))
        assert commits() != before


async def test_a_shim_that_is_gone_keeps_its_facts_and_comes_back(services, inventory):
    peer = await services.peer("watch")
    await inventory.add(peer.address, "a")
    before = await inventory.when("a", online)
    await peer.stop()
    gone = await inventory.when("a", unreachable)
    assert (gone.info, gone.gpu_driver) == (before.info, before.gpu_driver)
    await inventory.when("a", lambda instance: "nothing listens there" in instance.status_message)
    await services.peer("watch", listen=peer.address)
    assert (await inventory.when("a", online)).id == before.id


async def test_a_hung_shim_delays_no_other(services, inventory):
    hung, quick = await services.peer("watch", "get", "hang"), await services.peer("watch")
    await inventory.add(hung.address, "hung")
    await inventory.add(quick.address, "quick")
    await inventory.when("quick", online)
    assert (await inventory.get("hung")).status == PENDING


async def test_a_hung_shim_ends_up_unreachable(services, inventory, monkeypatch):
    monkeypatch.setattr("gpufleet_inventory.hosts.shim_client.FIRST_REPORT_SECONDS", 0.1)
    monkeypatch.setattr("gpufleet_inventory.hosts.shim_client.CALL_SECONDS", 0.1)
    await inventory.add((await services.peer("watch", "get", "hang")).address, "hung")
    assert "did not answer" in (await inventory.when("hung", unreachable)).status_message


async def test_a_host_that_falls_silent_is_noticed(services, inventory, monkeypatch):
    for name in ("PING_EVERY_SECONDS", "PING_TIMEOUT_SECONDS", "CONNECT_SECONDS"):
        monkeypatch.setattr(f"gpufleet_rpc.channels.{name}", 1)
    peer, silent = await services.peer("watch"), asyncio.Event()

    async def pump(reader, writer):
        with closing(writer):
            while data := await reader.read(2**16):
                writer.write(b"" if silent.is_set() else data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(peer.address.host, peer.address.port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as network:
        await inventory.add(f"127.0.0.1:{network.sockets[0].getsockname()[1]}", "a")
        await inventory.when("a", online)
        silent.set()
        silenced = await inventory.when("a", unreachable)
        assert (silenced.gpu_driver.version, "does not answer" in silenced.status_message) == (
            "570.86.15",
            True,
        )


@pytest.mark.parametrize(
    ("reply", "reason"),
    [(b"\xff\xff\xff", "cannot be read"), (b"\0" * 3 * 2**20, "larger")],
    ids=["junk", "huge"],
)
async def test_a_bad_report_does_not_replace_the_facts(services, inventory, reply, reason):
    peer = await services.peer("watch", "get")
    await inventory.add(peer.address, "a")
    await inventory.when("a", online)
    peer.report(reply)
    instance = await inventory.when("a", unreachable)
    assert (reason in instance.status_message, instance.gpu_driver.version) == (True, "570.86.15")


async def test_an_inventory_is_not_taken_for_an_old_shim(inventory):
    await inventory.add(inventory.address, "itself")
    assert "is an inventory" in (await inventory.when("itself", unreachable)).status_message


@pytest.mark.parametrize(
    ("accelerators", "vendor"),
    [
        ([("amd", False), ("nvidia", False), ("nvidia", False)], "nvidia"),
        ([("nvidia", False), ("amd", False)], "amd"),
        ([("amd", True), ("intel", True), ("nvidia", False)], "nvidia"),
        ([("nvidia", True)], "nvidia"),
        ([("tenstorrent", False), ("tenstorrent", False), ("amd", False)], None),
    ],
)
def test_the_main_driver_is_that_of_the_most_accelerators(accelerators, vendor):
    info = InstanceInfo(
        accelerators=[Accelerator(vendor=name, integrated=integrated) for name, integrated in accelerators],
        drivers=[GpuDriver(vendor=name) for name in ("amd", "intel", "nvidia")],
    )
    assert getattr(main_driver(info), "vendor", None) == vendor


async def test_a_removed_hosts_connection_ends_without_the_garbage_collector(services, inventory):
    peer = await services.peer("watch")
    await inventory.add(peer.address, "a")
    await inventory.when("a", lambda instance: instance.HasField("info"))

    def connections():
        return [each for each in psutil.Process().net_connections() if each.raddr[1:] == (peer.address.port,)]

    assert connections()
    gc.disable()
    try:
        await inventory.remove("a")
        await eventually(lambda: not connections())
    finally:
        gc.enable()
