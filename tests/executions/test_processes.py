"""Plain processes, at the shim's API."""

import asyncio
import errno
import os
import socket
import time

import pytest

from gpufleet.common.v1 import usage_pb2
from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.shim.v1.workload_service_pb2 import AllocateRequest, SetCordonRequest
from gpufleet_shim.jobs import retention
from gpufleet_sim.amd import add_amd
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.executions import ENDED, READY, RUNNING, outcome, process, until_file
from tests.support.nvidia_smi import record_calls
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = pytest.mark.shim_only

LONG = "exec sleep 120"


async def test_a_job_holds_its_gpus_and_leaves_its_status_and_log(host, tmp_path):
    script = f"echo $CUDA_VISIBLE_DEVICES $A $PWD; echo oops >&2; {until_file('end')}; exit 3"
    spec = process(script, tmp_path, {"A": "mine", "TOKEN": "hunter2"}, cpus=2, memory_mib=512)
    await host.start("job-1", spec, [2, 0], variables={"A": "set"})
    running = await host.until("job-1", RUNNING)
    assert (running.job_id, running.owner, running.cpus, running.memory_mib) == ("job@1", "ana", 2, 512)
    use = (await host.facts()).usage.accelerators[2]
    assert use.state == usage_pb2.ACCELERATOR_STATE_BUSY
    assert list(use.holders) == [usage_pb2.Holder(kind=usage_pb2.HOLDER_KIND_JOB, name="job@1", user="ana")]
    async with refused("RESOURCE_EXHAUSTED", "job@1 (ana)"):
        await host.stub.Allocate(AllocateRequest(allocation_id="a", gpu={"spec": "4"}))
    await host.acknowledge("job-1", "job-404", "../x")

    (tmp_path / "end").touch()
    ended = await host.until("job-1", ENDED)
    assert (outcome(ended), ended.start_time, await host.holders()) == (("exited", 3), running.start_time, {})
    await host.acknowledge("job-1")
    assert await host.reported() == {}
    assert await host.log("job-1") == f"{host.gpus[2]},{host.gpus[0]} set {tmp_path}\n".encode()
    assert await host.log("job-1", stderr=True, follow=True) == b"oops\n"
    stored = b"".join(path.read_bytes() for path in host.state_dir.rglob("*") if path.is_file())
    assert b"hunter2" not in stored
    assert b"exit 3" not in stored


async def test_capabilities(start_host):
    host = await start_host(processes=False)
    info = (await host.facts()).info
    assert {"jobs", "processes", "user_processes"} & set(info.capabilities) == {"jobs"}
    assert not info.HasField("processes")
    ended = await host.finish("job-1", process("true"), [0])
    assert (outcome(ended), "--processes" in ended.message) == (("refused", None), True)

    host.options["processes"] = True
    await host.restart()
    info = (await host.facts()).info
    assert ("processes" in info.capabilities, bool(info.processes.account)) == (True, True)
    assert ("user_processes" in info.capabilities) == (os.geteuid() == 0)


async def test_only_gpufleet_chooses_a_jobs_gpus(start_host, tree):
    add_amd(tree, count=1)
    host = await start_host()
    vendors = [accelerator.vendor for accelerator in (await host.facts()).info.accelerators]
    theirs = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "7")
    spec = process(
        "echo ${CUDA_VISIBLE_DEVICES-unset},${HIP_VISIBLE_DEVICES-unset},$ROCR_VISIBLE_DEVICES", "/", theirs
    )
    await host.finish("job-1", spec)
    assert await host.log("job-1") == b",unset,\n"
    await host.finish("job-2", spec, [vendors.index("amd")])
    cuda, hip, rocr = (await host.log("job-2")).strip().split(b",")
    assert (cuda, hip, rocr not in (b"", b"7")) == (b"unset", b"unset", True)


async def test_a_job_opens_only_its_own_gpu(start_host, tree):
    if os.geteuid() != 0:
        pytest.skip("It takes root to make device nodes.")
    # Twins of /dev/zero and /dev/full.
    for number, minor in enumerate((5, 7)):
        (tree.root / f"dev/nvidia{number}").unlink()
        os.mknod(tree.root / f"dev/nvidia{number}", 0o20666, os.makedev(1, minor))
    host = await start_host()
    is_fenced = (await host.facts()).info.processes.fenced
    await host.finish(
        "job-1", process("head -c1 nvidia0 nvidia1 | grep -a -o 'nvidia.'", tree.root / "dev"), [0]
    )
    assert (await host.log("job-1")).split() == [b"nvidia0"] + [b"nvidia1"] * (not is_fenced)


async def test_an_id_starts_once_however_often_it_is_asked_for(host, tmp_path):
    spec = process("echo ran >>runs", tmp_path)
    await asyncio.gather(*(host.start("job-1", spec, [0]) for _ in range(20)))
    ended = await host.until("job-1", ENDED)
    for _ in range(2):
        await host.acknowledge("job-1")
        await host.restart()
        assert await host.reported() == {}
        await host.start("job-1", spec, [0])
        assert await host.reported() == {"job-1": ended}
    assert (tmp_path / "runs").read_text() == "ran\n"


async def test_one_that_was_stopped_first_never_starts(host, tmp_path):
    await host.stop("job-1")
    unknown = (await host.reported())["job-1"]
    assert (unknown.job_id, unknown.state, outcome(unknown)) == ("job@1", ENDED, ("unknown", None))
    await host.acknowledge("job-1")
    await host.restart()
    assert await host.finish("job-1", process("touch ran", tmp_path)) == unknown
    assert not (tmp_path / "ran").exists()
    for name in ("job-1", "job-2"):
        async with refused("NOT_FOUND", name):
            await host.log(name)


async def test_many_callers_never_share_a_gpu(host, tmp_path):
    spec = process(until_file("end"), tmp_path)
    await asyncio.gather(*(host.start(f"job-{number}", spec, [number % 4]) for number in range(12)))
    losers = [execution for execution in (await host.reported()).values() if execution.state == ENDED]
    assert [outcome(execution) for execution in losers] == [("busy", None)] * 8
    assert all("held by job@" in one.message and "gpu-1" not in one.message for one in losers)
    assert len(await host.holders()) == 4
    (tmp_path / "end").touch()
    await host.until_holders({})


@pytest.mark.parametrize("status", [0, 1])
async def test_a_sweep_runs_no_vendor_tool_for_each_job(start_host, tree, status):
    calls = record_calls(tree)
    host, before, start = await start_host(), len(calls()), time.monotonic()

    async def run_on(gpu):
        for number in range(gpu, 24, 4):
            assert outcome(await host.finish(f"job-{number}", process(f"exit {status}"), [gpu])) == (
                "exited",
                status,
            )
            await host.acknowledge(f"job-{number}")

    await asyncio.gather(*map(run_on, range(4)))
    detections = sum(call.startswith("topo") for call in calls()[before:])
    readings = sum(call.startswith("--query-compute-apps") for call in calls()[before:]) - detections
    assert detections < (24 if status else 1)
    assert readings <= 2 * (time.monotonic() - start + 1)


async def test_what_passes_is_busy(start_host, tree):
    add_nvidia(tree, count=4, lost=[1], busy=[2])
    host = await start_host()
    await host.stub.SetCordon(SetCordonRequest(accelerator_id="3", cordoned=True))
    for gpu, words in {1: "unhealthy", 2: "python3", 3: "cordoned"}.items():
        ended = await host.finish(f"job-{gpu}", process("true"), [0, gpu])
        assert (outcome(ended), words in ended.message) == (("busy", None), True)
    assert outcome(await host.finish("job-4", process("true"), accelerator_ids=["GPU-gone"]))[0] == "busy"
    await host.stub.SetCordon(SetCordonRequest(cordoned=True, reason="fans"))
    assert "cordoned: fans" in (await host.finish("job-5", process("true"))).message


@pytest.mark.parametrize(
    ("spec", "fields", "words"),
    [
        (process("secret", "/no/such"), {}, "folder '/no/such' does not exist"),
        (process("secret", "/no/such"), {"prepare_only": True}, "'/no/such'"),
        (process("secret"), {"requester": {"user": {"name": "nobody-at-all"}}}, ""),
        (process("secret", environment={"A=": "secret"}), {}, "variables"),
        (process("secret", cpus=float("nan")), {}, "CPUs"),
        (process("secret", time_limit={"seconds": -1}), {}, "time limit"),
        (JobSpec(), {}, "neither a command"),
        (JobSpec(container={"services": [{"image": "busybox"}]}), {}, "runs no containers"),
    ],
)
async def test_what_lasts_is_refused(host, spec, fields, words):
    ended = await host.finish("job-1", spec, [0], **fields)
    assert (outcome(ended), ended.HasField("start_time"), await host.holders()) == (
        ("refused", None),
        False,
        {},
    )
    assert words in ended.message
    assert "secret" not in ended.message


async def test_bad_ids_and_too_many_jobs(host, monkeypatch):
    for name in ("", "..", "../x", ".reported", "A1", "a" * 129):
        for call in (host.start(name, process("true")), host.stop(name), host.log(name)):
            async with refused("INVALID_ARGUMENT", "no id for an execution"):
                await call
    monkeypatch.setattr("gpufleet_shim.jobs.service.MAX_UNENDED", 1)
    await host.start("job-1", process("true"), prepare_only=True)
    assert outcome(await host.finish("job-2", process("true"))) == ("busy", None)


async def test_a_stop_and_a_time_limit(host):
    await host.start("job-1", process("trap 'echo bye; exit 0' TERM; echo up; sleep 120 & wait"), [0])
    await host.until_printed("job-1", b"up")
    await host.stop("job-1")
    assert outcome(await host.until("job-1", ENDED)) == ("stopped", 0)
    assert await host.log("job-1") == b"up\nbye\n"

    ended = await host.finish("job-2", process(LONG, time_limit={"nanos": 200_000_000}), [0])
    assert outcome(ended) == ("timed_out", 143)
    assert ended.expire_time.ToMilliseconds() - ended.start_time.ToMilliseconds() in (199, 200, 201)


async def test_a_ready_job_waits_with_its_gpus_and_a_port_of_its_own(start_host, tmp_path):
    other_tree = Tree(tmp_path / "other")
    other_tree.add_host("gpu-2")
    host, other = await start_host(), await start_host(other_tree)
    spec = process("echo $MASTER_ADDR:$MASTER_PORT:$PET_MASTER_PORT")
    await host.start("job-1", spec, [1], prepare_only=True)
    ready = await host.until("job-1", READY)
    assert await host.holders() == {host.gpus[1]: ["job@1"]}
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", ready.master_port))
    await host.restart()
    assert list(host.first_report.executions) == [ready]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpufleet_shim.jobs.ports._PORTS", [ready.master_port])
        assert "no free port" in (await other.finish("job-2", spec)).message
    await other.finish("job-1", spec, master_port=ready.master_port, variables={"MASTER_ADDR": "a"})
    following = asyncio.create_task(host.log("job-1", follow=True))
    await host.start("job-1", spec, [1], prepare_only=True)
    assert await host.until("job-1", READY) == ready
    await host.start("job-1", spec, [1], variables={"MASTER_ADDR": "a"})
    assert (
        await following == await other.log("job-1") == b"a:%d:%d\n" % (ready.master_port, ready.master_port)
    )

    await host.start("job-3", spec, [1], prepare_only=True)
    await host.stop("job-3")
    stopped = await host.until("job-3", ENDED)
    assert (outcome(stopped), stopped.HasField("start_time")) == (("stopped", None), False)


async def test_logs_are_their_users_and_can_be_read_in_part(host):
    await host.finish("job-1", process("seq 5"))
    assert await host.log("job-1", tail=2) == b"4\n5\n"
    assert [(reply.log.data, reply.offset) async for reply in host.stream_log("job-1", offset=8)] == [
        (b"5\n", 10)
    ]
    await host.acknowledge("job-1")
    async with refused("PERMISSION_DENIED", "ana (made by an admin)"):
        await host.log("job-1", requester={"user": {"name": "ana"}})


async def test_a_gpu_that_fails_stops_its_job(start_host, tree):
    host = await start_host(refresh=0.2)
    await host.start("job-1", process(LONG), [0, 1])
    await host.start("job-2", process(LONG), [2], prepare_only=True)
    await host.start("job-3", process(LONG), [3])
    add_nvidia(tree, count=4, lost=[1, 2])
    failed = await host.until("job-1", ENDED)
    assert outcome(failed) == ("gpu_failed", 143)
    assert host.gpus[1] in failed.message
    assert "Xid 79" in failed.message
    assert outcome(await host.until("job-2", ENDED)) == ("busy", None)
    await host.until("job-3", RUNNING)
    await host.stop("job-3")
    assert outcome(await host.until("job-3", ENDED)) == ("stopped", 143)


@pytest.mark.parametrize(("xid", "ending"), [(79, "gpu_failed"), (94, "gpu_failed"), (31, "exited")])
async def test_a_crash_is_explained_before_the_next_detection(host, tree, xid, ending):
    address = (await host.facts()).info.accelerators[0].pci_address[:-2]
    line = f"4,3,70000000,-;NVRM: Xid (PCI:{address}): {xid}, pid=1"
    ended = await host.finish("job-1", process(f"echo '{line}' >>{tree.root}/dev/kmsg; exit 1"), [0])
    assert (outcome(ended), f"Xid {xid}" in ended.message) == ((ending, 1), True)
    innocent = await host.finish("job-2", process("exit 1"), [1 if xid == 79 else 0])
    assert (outcome(innocent), innocent.message) == (("exited", 1), "")


async def test_a_jobs_own_process_does_not_keep_its_gpu_busy(start_host, tree, tmp_path):
    host = await start_host()
    await host.start("job-1", process(until_file("end"), tmp_path), [0])
    add_nvidia(tree, count=4, busy=[0])
    (tree.root / "dev/nvidia0").read_text()
    await host.until_holders({host.gpus[0]: ["job@1", "python3"]})
    add_nvidia(tree, count=4)
    (tmp_path / "end").touch()
    await host.until("job-1", ENDED)
    assert await host.holders() == {}
    assert outcome(await host.finish("job-2", process("true"), [0])) == ("exited", 0)


async def test_a_full_disk_refuses_new_jobs_and_lets_old_ones_end(host, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await host.start("job-1", process(until_file("end"), tmp_path), [0])
    monkeypatch.setattr("gpufleet_shim.jobs.records.RecordStore.save", fail)
    spec = process("touch ran", tmp_path)
    unsaved = await host.finish("job-2", spec, [1])
    assert (outcome(unsaved), "No space left" in unsaved.message) == (("busy", None), True)
    assert await host.holders() == {host.gpus[0]: ["job@1"]}
    (tmp_path / "end").touch()
    assert (outcome(await host.until("job-1", ENDED)), await host.holders()) == (("exited", 0), {})
    await host.acknowledge("job-1", "job-2")
    monkeypatch.undo()
    assert await host.finish("job-2", spec, [1]) == unsaved
    assert not (tmp_path / "ran").exists()


async def test_a_record_that_was_cut_short_ends_and_runs_nothing(host):
    await host.start("job-1", process("true"), [0], prepare_only=True)
    await host.until("job-1", READY)
    await host.down()
    host.reports.clear()
    (host.state_dir / "executions/.reported/job-1").write_text('\n{"id": "jo')
    await host.up()
    assert (outcome(await host.finish("job-1", process("true"))), await host.holders()) == (
        ("host_failed", None),
        {},
    )


async def test_the_oldest_logs_go(start_host, monkeypatch):
    for name, value in {"PAUSE_SECONDS": 0.01, "MAX_KEPT": 3, "MAX_KEPT_BYTES": 2**20}.items():
        monkeypatch.setattr(retention, name, value)
    host = await start_host()

    def kept():
        return sorted(path.name for path in (host.state_dir / "executions").glob("job-*"))

    for number in range(5):
        await host.finish(f"job-{number}", process("echo hi"))
    await host.acknowledge("job-1", "job-2", "job-3", "job-4")
    await eventually(lambda: kept() == ["job-0", "job-2", "job-3", "job-4"])
    async with refused("NOT_FOUND", "no longer keeps"):
        await host.log("job-1")
    for number in (5, 6):
        await host.finish(f"job-{number}", process("head -c 600000 /dev/zero"))
        await host.acknowledge(f"job-{number}")
    await eventually(lambda: kept() == ["job-0", "job-6"])
    monkeypatch.setattr(retention, "KEPT_SECONDS", 0)
    await host.restart()
    await eventually(lambda: kept() == ["job-0"])
    assert await host.log("job-0") == b"hi\n"
