"""A folder whose disk can be made full, without the machine's own being touched."""

import asyncio
import contextlib
import resource
import shutil
import subprocess
from pathlib import Path

_MOUNTING = 'mount -t tmpfs -o size=64m,mode=700 tmpfs "$0" && echo mounted && exec cat'


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    if shutil.which("unshare") and shutil.which("nsenter"):
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNTING, folder]
        # The namespace lasts until its input is closed.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            if holder.stdout.readline():
                yield _Mounted(folder, holder.pid)
                return
    yield _Limited(folder)


class _Mounted:
    """A tmpfs, seen only by commands that start with `enter`, and by the test at `outside`."""

    def __init__(self, folder, pid):
        self.folder = folder
        self.outside = Path(f"/proc/{pid}/root{folder}")
        self.enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]

    async def keep_full(self, _pid_of_user):
        filler = self.outside / "filler"
        try:
            with filler.open("wb", buffering=0) as file:
                while True:
                    try:
                        file.write(bytes(2**20))
                    except OSError:
                        await asyncio.sleep(0.05)
        finally:
            filler.unlink()


class _Limited:
    """Where nothing can be mounted, the process that uses the folder may write no byte to any file."""

    enter = ()

    def __init__(self, folder):
        self.folder = self.outside = folder

    async def keep_full(self, pid_of_user):
        try:
            while True:
                _limit(pid_of_user(), 0)
                await asyncio.sleep(0.05)
        finally:
            _limit(pid_of_user(), resource.RLIM_INFINITY)


def _limit(pid, size):
    with contextlib.suppress(ProcessLookupError):
        if pid:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
