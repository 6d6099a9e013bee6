import json

import pytest

from gpufleet.common.v1 import health_pb2
from gpufleet.shim.v1 import instance_info_service_pb2 as api
from gpufleet.shim.v1.health_service_pb2 import GetHealthRequest
from gpufleet.shim.v1.health_service_pb2_grpc import HealthServiceStub
from gpufleet.shim.v1.instance_info_service_pb2_grpc import InstanceInfoServiceStub
from gpufleet_rpc import channels
from gpufleet_rpc.addresses import UnixAddress
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.facts.monitor import refresh_interval
from gpufleet_sim.nvidia import add_nvidia
from tests.support.devices import take_out_cards
from tests.support.services import refused, unknown_field
from tests.support.shims import get
from tests.support.waiting import eventually

pytestmark = pytest.mark.shim_only


@pytest.fixture
def host(tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=2, driver="570.86.15")
    return tree


async def info_when(shim, condition):
    async for reply in InstanceInfoServiceStub(shim.channel).WatchInstanceInfo(
        api.WatchInstanceInfoRequest()
    ):
        if condition(reply.info):
            return reply.info
    raise AssertionError("the watch ended")


async def accept(shim, request_id=""):
    async with channels.connect(UnixAddress(shim.state_dir / "shim.sock")) as channel:
        request = api.AcceptChangesRequest(request_id=request_id)
        return list((await InstanceInfoServiceStub(channel).AcceptChanges(request)).accelerator_ids)


def codes(info):
    return [problem.code for problem in info.problems]


async def test_it_serves_facts_and_health(services, host):
    shim = await services.shim(host)
    info = (await get(shim)).info
    assert (info.hostname, info.drivers[0].version) == ("gpu-1", "570.86.15")
    assert [each.name for each in info.accelerators] == ["H100", "H100"]
    assert "watch_instance_info" in info.capabilities
    health = (await HealthServiceStub(shim.channel).GetHealth(GetHealthRequest())).health
    assert health.status == health_pb2.HEALTH_STATUS_HEALTHY
    assert [each.accelerator_id for each in health.accelerators] == [each.id for each in info.accelerators]


async def test_a_request_runs_no_tool(services, host, tmp_path):
    (host.root / "usr/bin/nvidia-smi").rename(tmp_path / "real")
    host.add_tool("usr/bin/nvidia-smi", f'echo run >> {tmp_path}/runs; exec {tmp_path}/real "$@"')
    shim = await services.shim(host, refresh=3600)
    await get(shim)
    runs = (tmp_path / "runs").read_text()
    for _ in range(20):
        await get(shim)
    assert (tmp_path / "runs").read_text() == runs != ""


async def test_a_watch_sends_a_driver_upgrade_and_nothing_before_it(services, host):
    shim = await services.shim(host)
    watch = InstanceInfoServiceStub(shim.channel).WatchInstanceInfo(api.WatchInstanceInfoRequest())
    first = await watch.read()
    passes = set()

    async def three_more_passes():
        passes.add((await get(shim)).detect_time.ToNanoseconds())
        return len(passes) > 3

    await eventually(three_more_passes)
    add_nvidia(host, count=2, driver="580.82.07")
    assert await watch.read() != first
    await info_when(shim, lambda info: info.drivers[0].version == "580.82.07" and not info.problems)


@pytest.mark.parametrize(
    ("script", "code"),
    [("exit 9", "probe_failed"), ("echo nonsense", "probe_failed"), ("sleep 600", "probe_timeout")],
)
async def test_a_failed_probe_keeps_the_last_facts_until_it_recovers(services, host, script, code):
    shim = await services.shim(host, tool_seconds=1.5)
    before = await info_when(shim, lambda info: not info.problems)
    host.add_tool("usr/bin/nvidia-smi", script)
    during = await info_when(shim, lambda info: code in codes(info) and info.accelerators[0].stale)
    assert [(each.id, each.memory_mib) for each in during.accelerators] == [
        (each.id, each.memory_mib) for each in before.accelerators
    ]
    assert "gpu_lost" not in codes(during)
    add_nvidia(host, count=2, driver="570.86.15")
    assert await info_when(shim, lambda info: not info.problems) == before


async def test_a_card_that_is_gone_after_a_reboot_is_lost_until_accepted(services, host):
    shim = await services.shim(host)
    first, second = (each.id for each in (await get(shim)).info.accelerators)
    await shim.stop()
    take_out_cards(host, leaving=1)
    for _reboot in range(2):
        await shim.stop()
        shim = await services.shim(host)
        info = (await get(shim)).info
        assert [(each.id, each.allocatable) for each in info.accelerators] == [(first, True), (second, False)]
        assert [(each.code, each.accelerator_id) for each in info.problems] == [("gpu_lost", second)]
    assert await accept(shim, "r1") == [second]
    assert not (await get(shim)).info.problems
    await shim.stop()
    shim = await services.shim(host)
    assert [each.id for each in (await get(shim)).info.accelerators] == [first]
    assert await accept(shim, "r1") == [second]
    assert await accept(shim, "r2") == []


async def test_a_lost_card_that_comes_back_is_healthy(services, host):
    shim = await services.shim(host)
    before = (await get(shim)).info
    await shim.stop()
    take_out_cards(host, leaving=1)
    shim = await services.shim(host)
    assert codes((await get(shim)).info) == ["gpu_lost"]
    add_nvidia(host, count=2, driver="570.86.15")
    assert (await info_when(shim, lambda info: not info.problems)).accelerators == before.accelerators


async def test_plain_tcp_only_reads(services, host):
    shim = await services.shim(host)
    async with refused("PERMISSION_DENIED", "on that host"):
        await InstanceInfoServiceStub(shim.channel).AcceptChanges(api.AcceptChangesRequest())


async def test_a_newer_inventory_may_read_with_new_fields_but_not_write(services, host):
    shim = await services.shim(host)
    async with channels.connect(UnixAddress(shim.state_dir / "shim.sock")) as channel:
        stub = InstanceInfoServiceStub(channel)
        reply = await stub.GetInstanceInfo(api.GetInstanceInfoRequest.FromString(unknown_field()))
        assert reply.info.hostname == "gpu-1"
        async with refused("FAILED_PRECONDITION", "does not know"):
            await stub.AcceptChanges(api.AcceptChangesRequest.FromString(unknown_field()))


async def test_a_state_folder_serves_one_shim(services, host):
    shim = await services.shim(host)
    with pytest.raises(FailedPreconditionError, match="Another shim"):
        await services.shim(host)
    assert await accept(shim) == []


async def test_damaged_state_is_reported_and_kept(services, host):
    state_dir = services.folder / "shim-root"
    state_dir.mkdir()
    (state_dir / "hardware.json").write_text('{"format": 1, "in')
    info = (await get(await services.shim(host))).info
    assert (codes(info), len(info.accelerators)) == (["state_damaged"], 2)
    assert [path.read_text() for path in state_dir.glob("*.damaged-*")] == ['{"format": 1, "in']


async def test_state_from_a_newer_release_is_left_alone(services, host):
    state = services.folder / "shim-root" / "hardware.json"
    state.parent.mkdir()
    state.write_text(json.dumps({"format": 99}))
    with pytest.raises(FailedPreconditionError, match="newer gpufleet"):
        await services.shim(host)
    assert json.loads(state.read_text()) == {"format": 99}


async def test_state_that_cannot_be_saved_is_a_problem_until_it_can(services, host):
    obstacle = services.folder / "shim-root" / "hardware.json.new"
    obstacle.mkdir(parents=True)
    shim = await services.shim(host)
    assert codes((await get(shim)).info) == ["state_not_saved"]
    obstacle.rmdir()
    await info_when(shim, lambda info: not info.problems)
    assert (shim.state_dir / "hardware.json").exists()


@pytest.mark.parametrize(("cpu_seconds", "interval"), [(0.01, 30), (0.3, 100), (20, 300)])
def test_costly_detection_runs_less_often(cpu_seconds, interval):
    assert refresh_interval(cpu_seconds) == pytest.approx(interval)
