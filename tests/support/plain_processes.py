"""Runs real plain processes through the shim's process runtime, with no shim around it."""

import asyncio
import contextlib
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gpufleet_shim.runtimes.log_files import read_log
from gpufleet_shim.runtimes.process import hierarchies
from gpufleet_shim.runtimes.process.records import Record
from gpufleet_shim.runtimes.process.runtime import Launch, ProcessRuntime
from tests.support import needs
from tests.support.waiting import eventually, patiently

# Each of these prints its pid, ignores SIGTERM and has left the job's session or its parent.
ESCAPING = """
stay='trap "" TERM; echo $$; exec sleep 600'
setsid sh -c "$stay" &
(sh -c "$stay" &)
(setsid sh -c "$stay" &)
"""
_STARTER = """
import asyncio, os, pickle, sys
sys.path[:0] = sys.argv[1:]
from gpufleet_shim.runtimes.process.runtime import ProcessRuntime
asyncio.run(ProcessRuntime().start(*pickle.load(sys.stdin.buffer)))
os.kill(os.getpid(), 9)
"""


def script(text, **settings):
    return Launch(**{"command": ["sh", "-c", text], "directory": "/", **settings})


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hierarchies_with(*controllers):
    """The mounted hierarchies that have these controllers. The test needs the first of them."""
    needs.root_user()
    found = [found for found in hierarchies.find() if found.controllers & set(controllers)]
    if not any(controllers[0] in hierarchy.controllers for hierarchy in found):
        # No machine need have both versions of cgroups, so CI does not fail for this.
        pytest.skip(f"needs the cgroup hierarchy {controllers[0] or 'v2'}")
    return found


class Job:
    def __init__(self, runtime, folder):
        self.runtime, self.folder = runtime, folder

    @property
    def supervisor(self):
        return psutil.Process(int(Record(self.folder).supervisor.partition("@")[0]))

    async def wait(self):
        async with patiently(lambda: f"The job in {self.folder} has not ended."):
            return await self.runtime.wait(self.folder)

    async def stop(self):
        await self.runtime.stop(self.folder)
        return await self.wait()

    async def output(self, *, stderr=False):
        pieces = [piece.data async for piece in read_log(self.folder) if piece.stderr == stderr]
        return b"".join(pieces).decode()

    async def lines(self, count):
        """Waits until it has printed so many lines."""

        async def printed():
            text = await self.output()
            return text.count("\n") >= count and text.splitlines()[:count]

        return await eventually(printed)


class Jobs:
    """Ends its jobs when it is closed, and checks that they have left no cgroup."""

    def __init__(self, folder):
        self.folder, self.runtime = folder, ProcessRuntime()
        self._jobs = []

    def new(self, folder=None):
        self._jobs.append(Job(self.runtime, folder or self.folder / f"job-{len(self._jobs)}"))
        return self._jobs[-1]

    async def start(self, launch, folder=None):
        job = self.new(folder)
        await self.runtime.start(job.folder, launch)
        return job

    async def run(self, launch):
        job = await self.start(launch)
        job.result = await job.wait()
        return job

    async def start_and_crash(self, launch, *, wrapper=(), packages=()):
        """Starts the job from another process, which is killed at once."""
        job = self.new()
        command = [*wrapper, sys.executable, "-c", _STARTER, *packages]
        request = pickle.dumps((job.folder, launch))
        done = await asyncio.to_thread(subprocess.run, command, input=request, capture_output=True)
        assert done.returncode == -9, done.stderr
        return job

    async def aclose(self):
        for job in self._jobs:
            await job.stop()
        assert not [path for job in self._jobs for path in _cgroups_left(job)]


def _cgroups_left(job):
    return filter(Path.exists, map(Path, Record(job.folder).cgroups))


def with_mounts(commands):
    """A prefix for a command, which then runs in a mount namespace where the commands have run."""
    needs.root_user()
    unshare = [needs.program("unshare"), "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        needs.missing("the right to make a mount namespace")
    return [*unshare, "sh", "-ec", f'{commands}; exec "$@"', "sh"]


@contextlib.contextmanager
def small_disk(mount_point):
    """Gives a folder on a file system of 1 MiB, which no other process has mounted."""
    mount_point.mkdir()
    command = [*with_mounts(f"mount -t tmpfs -o size=1m tmpfs {mount_point}; echo"), "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield Path(f"/proc/{holder.pid}/root{mount_point}")


def fill(folder):
    with contextlib.suppress(OSError), (folder / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
