"""Starts, awaits and stops plain processes. Each is known by its execution's own folder."""

import asyncio
import errno
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpufleet.common.v1.instance_info_pb2 import ProcessSupport
from gpufleet_rpc import lifecycle
from gpufleet_shim.runtimes.process import hierarchies, members, probing, records, spawning
from gpufleet_shim.runtimes.process.cgroups import JobCgroups
from gpufleet_shim.runtimes.process.launch import DiskFullError, Launch, NotStartedError, Outcome, Result
from gpufleet_shim.runtimes.process.records import Record

__all__ = ["DiskFullError", "Launch", "NotStartedError", "Outcome", "ProcessRuntime", "Result"]

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 1.0
_DISK_FULL = "The disk of the shim's state folder is full, so the job's status could not be kept."


class ProcessRuntime:
    """Runs each program under a supervisor, which outlives the shim and writes the log in the folder.

    It needs no closing. The caller removes a folder once `wait` has returned and the log may go.
    """

    def __init__(self, cgroup_hierarchies: Sequence[hierarchies.Hierarchy] | None = None) -> None:
        """By default it uses all hierarchies that are mounted."""
        self._hierarchies = cgroup_hierarchies
        self._probing: asyncio.Task[probing.Host] | None = None
        self._starts: dict[Path, asyncio.Task[float]] = {}
        self._children: dict[Path, spawning.Child] = {}

    async def support(self) -> ProcessSupport:
        """The first call probes the host."""
        return (await self._host()).support

    async def check(self, launch: Launch) -> None:
        """Raises `NotStartedError` if `start` would refuse the account or the folder. Nothing changes."""
        _validate(launch)
        await spawning.Spawner().check(spawning.request_for(launch))

    async def start(self, folder: Path, launch: Launch) -> float:
        """Returns when the program started, in seconds since the epoch, or raises `NotStartedError`.

        A folder's program starts at most once, and a repeat gives the first answer. A command that cannot
        be found or run counts as started, and exits with 127 or 126. The start goes on if this is cancelled.
        """
        if folder not in self._starts:
            self._starts[folder] = asyncio.create_task(self._start(folder, launch))
            self._starts[folder].add_done_callback(lambda _: self._starts.pop(folder))
        return await asyncio.shield(self._starts[folder])

    def start_time(self, folder: Path) -> float | None:
        """When the program started, also if an earlier shim started it. None if it has not."""
        return Record(folder).start_time

    async def wait(self, folder: Path) -> Result:
        """Returns when no process of the job is left, also if an earlier shim started it."""
        await self._started(folder)
        return await self._result(folder)

    async def stop(self, folder: Path) -> None:
        """Has the job sent SIGTERM, and SIGKILL after its grace period. It does not wait for the end."""
        # First for a supervisor whose program is stuck in its start, then for one that was yet to be made.
        records.ask_to_stop(folder)
        if folder in self._starts:
            await self._started(folder)
            records.ask_to_stop(folder)

    async def _host(self) -> probing.Host:
        if self._probing is None:
            found = hierarchies.find() if self._hierarchies is None else list(self._hierarchies)
            self._probing = asyncio.create_task(probing.probe(found))
        return await asyncio.shield(self._probing)

    async def _started(self, folder: Path) -> None:
        if folder in self._starts:
            await asyncio.wait([self._starts[folder]])

    async def _start(self, folder: Path, launch: Launch) -> float:
        refusal = ""
        if Record(folder).exists:
            # An earlier shim's supervisor may be in the middle of the start.
            while records.is_supervised(folder) and Record(folder).start_time is None:  # noqa: ASYNC110
                await asyncio.sleep(_PAUSE_SECONDS)
        else:
            _validate(launch)
            refusal = await self._launch(folder, launch)
        if (start_time := Record(folder).start_time) is not None:
            return start_time
        result = await self._result(folder, refusal)
        if result.message == _DISK_FULL:
            raise DiskFullError(result.message)
        raise NotStartedError(result.message or "It was ended before its program started.")

    async def _launch(self, folder: Path, launch: Launch) -> str:
        """Returns why there is no supervisor, if there is none."""
        host = await self._host()
        try:
            child = await lifecycle.uninterrupted(asyncio.to_thread(_spawn, host, folder, launch))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return _DISK_FULL
            return f"The shim cannot set up the job: {error.strerror}."
        self._children[folder] = child
        said = await spawning.last_words(child)
        return said and f"The job's supervisor failed: {said}"

    async def _result(self, folder: Path, refusal: str = "") -> Result:
        with records.watching(folder) as pipe:
            if pipe is not None:
                await spawning.read_to_end(pipe)
        pause = _PAUSE_SECONDS
        while not (result := await asyncio.to_thread(_clean_up, folder, self._children.get(folder), refusal)):
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._children.pop(folder, None)
        return result


def _validate(launch: Launch) -> None:
    if launch.account is not None and os.geteuid() != 0:
        raise NotStartedError("The shim does not run as root, so it runs plain processes only for admins.")
    if not launch.command or not launch.command[0]:
        raise NotStartedError("The job has no command.")
    if not launch.directory.startswith("/"):
        raise NotStartedError("The job's folder is not an absolute path.")
    if any(not name or "=" in name for name in launch.environment):
        raise NotStartedError("The name of one of the job's variables is empty or holds `=`.")
    texts = (*launch.command, launch.directory, *launch.environment, *launch.environment.values())
    if any("\0" in text for text in texts):
        raise NotStartedError("The job's command, folder or environment holds a NUL character.")


def _spawn(host: probing.Host, folder: Path, launch: Launch) -> spawning.Child:
    unique = os.urandom(8).hex()
    name = re.sub(r"[^\w-]", "_", folder.name, flags=re.ASCII)[:64]
    cgroups = JobCgroups(host.controls, f"{name}-{unique}", launch)
    if tag := "" if cgroups.paths else unique:
        launch = replace(launch, environment={**launch.environment, members.TAG_VARIABLE: tag})
    with records.created(folder, tag, cgroups.paths, list(host.spawner.cgroups)) as files:
        cgroups.create()
        request = spawning.request_for(launch, cgroups) | {"folder": str(folder.absolute())}
        return host.spawner.spawn("supervise", request, files, launch.stdio)


def _clean_up(folder: Path, child: spawning.Child | None, refusal: str) -> Result | None:
    """Call it once the supervisor has closed its files. Returns None while a process is left."""
    if child:
        child.wait()
    record = Record(folder)
    if record.is_of_this_boot:
        if members.is_running(record.supervisor):
            return None
        if not record.result and (leftovers := _leftovers(record)):
            members.kill(leftovers, record.cgroups)
            return None
        members.remove_cgroups([*record.cgroups, *record.supervisor_cgroups])
    records.remove_door(folder)
    return record.result or record.conclude(refusal)


def _leftovers(record: Record) -> set[int]:
    if not record.first_process:
        return set()
    return members.in_cgroups(record.cgroups) | members.tagged(record.tag, record.first_process)
