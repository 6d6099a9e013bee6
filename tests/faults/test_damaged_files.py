"""Every file of a state folder, damaged in every way, is named to the user and kept."""

import json
import random
import re

import pytest

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.shim.v1 import workload_service_pb2 as workload
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc import state_files, tokens
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.devices import checkpoint
from gpufleet_shim.projects import journal
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.process import records
from gpufleet_sim.nvidia import add_nvidia
from tests.support.executions import ENDED, RUNNING, JobHost, outcome, process, until_file
from tests.support.joining import join
from tests.support.ports import free_address
from tests.support.services import refused
from tests.support.shims import Shim, get
from tests.support.waiting import eventually


def damaged(whole):
    """Empty, cut short three ways, overwritten two ways, and of another kind."""
    noise = random.Random(0).randbytes(len(whole) + 1)
    return [b"", whole[:3], whole[: len(whole) // 2], whole[:-8], noise, bytes(len(whole) + 1), b"[1]\x01"]


def with_wrong_values(value):
    """Copies of a JSON value, each with one part of the wrong type."""
    yield from ([[], 7] if isinstance(value, dict) else [{}, "\ud800", float("nan")])
    if isinstance(value, dict):
        yield from (value | {key: wrong} for key in value for wrong in with_wrong_values(value[key]))
    elif isinstance(value, list) and value:
        yield from ([wrong, *value[1:]] for wrong in with_wrong_values(value[0]))


async def refuses_to_start(start, path, contents):
    whole = path.read_bytes()
    for content in contents:
        path.write_bytes(content)
        with pytest.raises(FailedPreconditionError, match=re.escape(str(path))):
            await start()
        assert path.read_bytes() == content
    path.write_bytes(whole)


@pytest.fixture
async def shim(services, tree):
    tree.add_host("a")
    add_nvidia(tree, count=2)
    shim = await Shim(services, tree).restart()
    await shim.allocate("kept", "1", lifetime={"seconds": 600})
    await shim.allocate("given-back", "1")
    await shim.release("given-back")
    await shim.release("never-made")
    await shim.cordon("1")
    shim.folder = shim.running.state_dir
    return shim


async def test_holds_with_any_wrong_value_are_damaged(shim):
    path = shim.folder / "holds.json"
    whole = json.loads(path.read_text())
    kept = whole["allocations"]["kept"]
    out_of_range = [{"create_time": 1e300}, {"expire_time": -1e300}, {"keys": ['"abcd"']}, {"keys": ["[1]"]}]
    for wrong in [
        *with_wrong_values(whole),
        *(whole | {"allocations": {"kept": kept | each}} for each in out_of_range),
        whole | {"cordons": {"gpu": "fan"}},
        whole | {"answers": {"a": {"time": 1, "hold": None, "refusal": []}}},
        {"format": 1},
    ]:
        path.write_text(json.dumps(wrong))
        with pytest.raises(state_files.DamagedError):
            checkpoint.file_in(shim.folder).load()


async def test_damaged_holds_stay_and_nothing_is_handed_out(shim):
    path = shim.folder / "holds.json"
    for content in damaged(path.read_bytes()):
        path.write_bytes(content)
        await shim.restart()
        for write in (shim.allocate("new", "1"), shim.release("kept"), shim.cordon()):
            async with refused("FAILED_PRECONDITION", f"{path} is damaged"):
                await write
        assert [each.code for each in (await get(shim.running)).info.problems] == ["holds_damaged"]
        assert path.read_bytes() == content


async def test_damaged_hardware_is_set_aside(shim):
    path = shim.folder / "hardware.json"
    whole = json.loads(path.read_text())
    contents = [*damaged(path.read_bytes()), json.dumps(whole | {"info": "/w=="}).encode()]
    for content in contents:
        await shim.running.stop()
        path.write_bytes(content)
        problems = (await get((await shim.restart()).running)).info.problems
    kept = state_files.kept_as_damaged(shim.folder)
    assert [each.read_bytes() for each in kept] == contents
    assert all(str(each) in problem.message for each, problem in zip(kept, problems, strict=True))


async def test_a_shim_does_not_start_with_a_damaged_id_or_newer_files(shim):
    await refuses_to_start(
        shim.restart, shim.folder / "shim.id", damaged((shim.folder / "shim.id").read_bytes())
    )
    for name in ("holds.json", "hardware.json"):
        await refuses_to_start(shim.restart, shim.folder / name, [b'{"format": 2}'])


async def test_a_refusal_that_could_not_be_saved_still_stands(shim):
    await shim.release("kept")
    (shim.folder / "holds.json.new").mkdir()
    late = workload.AllocateRequest(allocation_id="late", gpu=GpuRequest(spec="1"))
    async with refused("FAILED_PRECONDITION", "cannot save"):
        await shim.stub.Allocate(late)
    (shim.folder / "holds.json.new").rmdir()
    await shim.release("anything")
    await shim.restart()
    async with refused("FAILED_PRECONDITION", "cannot save"):
        await shim.stub.Allocate(late)


def test_a_damaged_token_is_not_accepted(tmp_path):
    path = tmp_path / "token"
    for content in damaged(tokens.read_or_make(path).encode()):
        path.write_bytes(content)
        with pytest.raises(state_files.DamagedError):
            tokens.read_or_make(path)
        assert path.read_bytes() == content
    path.write_text("my-own")
    assert tokens.read_or_make(path) == "my-own"


@pytest.fixture
def host(tmp_path):
    """Without an engine, which a damaged file must keep from being asked."""
    host = Host(None, Settings(state_dir=tmp_path), "shim")
    host.folder.mkdir()
    return host


async def test_a_damaged_journal_is_set_aside_and_a_newer_one_stays(host):
    path = host.folder / "demo.json"
    await journal.save(host, "demo", journal.Journal(["a"], ["a"], [["volume", "data"]]))
    whole = json.loads(path.read_text())
    contents = damaged(path.read_bytes()) + [json.dumps(each).encode() for each in with_wrong_values(whole)]
    for content in contents:
        path.write_bytes(content)
        assert (await journal.commit_or_rollback(host, None, "demo", []), journal.pending(host)) == (
            [],
            set(),
        )
    assert [each.read_bytes() for each in state_files.kept_as_damaged(host.folder.parent)] == contents
    path.write_text(json.dumps(whole))
    await refuses_to_start(
        lambda: journal.commit_or_rollback(host, None, "demo", []), path, [b'{"format": 2}']
    )


def test_a_damaged_salt_is_not_used(host):
    for content in damaged(bytes(32)):
        (host.folder / "salt").write_bytes(content)
        with pytest.raises(state_files.DamagedError):
            host.digest("settings")


async def test_a_shim_does_not_start_with_damaged_certificates(services, inventory, tree):
    identity = await join(inventory, services.folder / "shim-root", free_address())

    async def start():
        # A start that failed keeps its socket for as long as its process lives.
        (identity.state_dir / "shim.sock").unlink(missing_ok=True)
        await services.shim(tree, tls=True)

    for path in vars(identity.tls).values():
        await refuses_to_start(start, path, damaged(path.read_bytes()))


@pytest.fixture
async def job_host(services, tree):
    tree.add_host("a")
    add_nvidia(tree, count=8)
    async with JobHost(services, tree) as host:
        yield host


async def start_jobs(host, folder):
    """One for each kind of damage. They run until the folder has the file `end`."""
    names = [f"job-{gpu}" for gpu in range(len(damaged(b"")))]
    for gpu, name in enumerate(names):
        script = f"echo {name} >>ran; echo before; {until_file('end')}; echo after; exit 3"
        await host.start(name, process(script, folder), [gpu])
        await host.until(name, RUNNING)
        await host.until_printed(name, b"before")
    await host.down()
    # A report may rightly go backwards after damage.
    host.reports.clear()
    return names


def damage_each(paths):
    contents = [damaged(path.read_bytes())[kind] for kind, path in enumerate(paths)]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return contents


async def test_a_job_whose_record_is_damaged_is_stopped_and_not_started_again(job_host, tmp_path):
    names, executions = await start_jobs(job_host, tmp_path), job_host.state_dir / "executions"
    contents = damage_each([executions / ".reported" / name for name in names])
    await job_host.up()
    # Only its last line is cut short, as after a power cut, and the job's own files make up for that.
    whole = names.pop(3)
    for name in names:
        await job_host.start(name, process(f"echo {name} >>ran", tmp_path))
        ended = await job_host.until(name, ENDED)
        assert (outcome(ended)[0], "damaged" in ended.message) == ("host_failed", True)
        assert not records.is_supervised(executions / name)
    assert await job_host.holders() == {job_host.gpus[3]: ["job@3"]}
    (tmp_path / "end").touch()
    assert outcome(await job_host.until(whole, ENDED)) == ("exited", 3)
    assert (tmp_path / "ran").read_text().split() == sorted([*names, whole])
    kept = state_files.kept_as_damaged(job_host.state_dir)
    assert [path.read_bytes() for path in kept] == contents[:3] + contents[4:]
    assert [problem.code for problem in (await job_host.facts()).info.problems] == ["state_damaged"] * len(
        kept
    )


async def test_a_record_with_any_wrong_value_does_not_stop_the_shim(job_host):
    await job_host.finish("job-1", process("true"), [0])
    await job_host.down()
    job_host.reports.clear()
    folder = job_host.state_dir / "executions/.reported"
    lines = (folder / "job-1").read_text().splitlines()
    whole = {name: value for line in filter(None, lines) for name, value in json.loads(line).items()}
    del whole["id"]
    wrongs = [wrong for wrong in with_wrong_values(whole) if isinstance(wrong, dict)]
    for number, wrong in enumerate(wrongs, 2):
        (folder / f"job-{number}").write_text(json.dumps(wrong | {"id": f"job-{number}"}))
    await job_host.up()
    for number in range(1, len(wrongs) + 2):
        await job_host.until(f"job-{number}", ENDED)
    assert await job_host.holders() == {}


async def test_a_job_whose_status_and_log_are_damaged_ends_with_its_own_status_or_none(job_host, tmp_path):
    names = await start_jobs(job_host, tmp_path)
    folders = [job_host.state_dir / "executions" / name for name in names]
    (tmp_path / "end").touch()
    await eventually(lambda: not any(map(records.is_supervised, folders)))
    for file in ("process.status", "log.0"):
        damage_each([folder / file for folder in folders])
    await job_host.up()
    for name in names:
        assert outcome(await job_host.until(name, ENDED)) in [("exited", 3), ("host_failed", None)]
        assert b"before\nafter\n".startswith(await job_host.log(name))
    assert await job_host.holders() == {}
