"""A state disk that jobs have filled."""

import shutil

import pytest

from gpufleet_shim.jobs import retention
from tests.support.executions import ENDED, outcome, process, until_file
from tests.support.plain_processes import fill, small_disk
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = pytest.mark.shim_only


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as folder:
        yield folder


@pytest.fixture
async def host(disk, start_host, monkeypatch):
    monkeypatch.setattr(retention, "ROOM_CHECK_SECONDS", 3600)
    host = await start_host()
    await host.down()
    (host.state_dir / "executions").symlink_to(disk)
    return await host.up()


def printing(kib, then="true", directory="/"):
    return process(f"head -c {kib}k /dev/zero; {then}", directory)


async def test_the_oldest_logs_of_ended_jobs_make_room_for_a_new_one(host, disk, tmp_path):
    await host.start("job-0", printing(200, f"echo up; {until_file('end')}", tmp_path))
    await host.until_printed("job-0", b"up")
    await host.finish("job-1", process("echo small"))
    await host.finish("job-2", printing(100, "exit 2"))
    await host.finish("job-3", printing(100))
    await host.finish("job-4", printing(100))
    await host.acknowledge("job-1", "job-2", "job-4")
    fill(disk)

    assert outcome(await host.finish("job-5", process("echo new"), [0])) == ("exited", 0)
    for name in ("job-2", "job-3"):
        async with refused("NOT_FOUND", "was dropped, as the disk"):
            await host.log(name)
    sizes = [len(await host.log(f"job-{number}")) for number in (0, 1, 4, 5)]
    assert sizes == [200 * 1024 + 3, 6, 100 * 1024, 4]
    assert outcome(await host.finish("job-2", process("true"))) == ("exited", 2)
    (tmp_path / "end").touch()
    await host.until("job-0", ENDED)


async def test_room_is_made_without_a_new_job(host, disk, monkeypatch):
    monkeypatch.setattr(retention, "ROOM_CHECK_SECONDS", 0.01)
    await host.restart()
    assert outcome(await host.finish("job-1", printing(2000))) == ("exited", 0)
    await eventually(lambda: shutil.disk_usage(disk).free > 2**19)


async def test_records_alone_do_not_fill_it(host, disk):
    for number in range(60):
        (folder := disk / f"old-{number}").mkdir()
        (folder / "record").write_bytes(bytes(2**14))
    fill(disk)
    await host.restart()
    assert outcome(await host.finish("job-1", process("true"))) == ("exited", 0)
    assert 0 < len(list(disk.glob("old-*"))) < 60
