import psutil
import pytest

from gpufleet.common.v1.terminal_pb2 import Command
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.runtimes.process import visiting
from tests.support import needs
from tests.support.plain_processes import script


async def visit(job, text):
    async with visiting.guest(job.folder, Command(arguments=["sh", "-c", text])) as guest:
        return b"".join([data async for _, data in guest.output()]).decode(), await guest.exit_code()


async def test_a_command_is_behind_its_jobs_fence(jobs):
    needs.root_user()
    if not (await jobs.runtime.support()).fenced:
        needs.missing("cgroups that can forbid a device")
    job = await jobs.start(script("exec sleep 600", forbidden_devices=["/dev/full"], account="nobody"))
    output, _ = await visit(job, "id -un; head -c1 /dev/full 2>&1")
    assert output.startswith("nobody\n") and "not permitted" in output


async def test_commands_inherit_no_descriptor_and_leave_none(jobs):
    job = await jobs.start(script("exec sleep 600"))
    own, supervisors = psutil.Process().num_fds(), job.supervisor.num_fds()
    for _ in range(5):
        assert await visit(job, "ls /proc/$$/fd; true") == ("0\n1\n2\n", 0)
    assert psutil.Process().num_fds() <= own
    # It closes the last connection after it has answered.
    assert job.supervisor.num_fds() <= supervisors + 1


async def test_a_job_that_has_ended_or_is_from_an_older_shim_takes_no_command(jobs):
    job = await jobs.run(script("true"))
    with pytest.raises(FailedPreconditionError, match="is ending"):
        await visit(job, "true")
    job = await jobs.start(script("exec sleep 600"))
    (job.folder / "process.door").unlink()
    with pytest.raises(FailedPreconditionError, match="older shim"):
        await visit(job, "true")
