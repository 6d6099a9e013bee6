"""Starts a supervisor, outside the shim's unit where systemd would end it with the shim."""

import asyncio
import contextlib
import marshal
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet_rpc.errors import printable
from gpufleet_shim.runtimes.process import supervisor
from gpufleet_shim.runtimes.process.cgroups import JobCgroups
from gpufleet_shim.runtimes.process.launch import Launch, NotStartedError

# Imported and not run as a script, so that its compiled form is cached.
_BOOTSTRAP = f"import sys; sys.path.append(sys.argv[2]); from {supervisor.__name__} import main; main()"
_PACKAGES = str(Path(__file__).parents[3])

Child = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Spawner:
    """Starts supervisors. Each leaves the unit through `cgroups` or through `wrapper`, if at all."""

    cgroups: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()
    wrapper_environment: Mapping[str, str] = field(default_factory=dict)

    def spawn(
        self, action: str, request: dict[str, object], files: Mapping[str, int], stdio: Sequence[int] = ()
    ) -> Child:
        """Blocks until the child has all but read the request."""
        # Some interpreters find their own library only by this.
        environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        child = subprocess.Popen(
            [*self.wrapper, sys.executable, "-I", "-S", "-c", _BOOTSTRAP, action, _PACKAGES],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(*files.values(), *stdio),
            cwd="/",
            env=environment | dict(self.wrapper_environment),
            start_new_session=True,
        )
        assert child.stdin
        with contextlib.suppress(BrokenPipeError), child.stdin:
            inherited = {**files, "stdio": list(stdio), "supervisor_cgroups": list(self.cgroups)}
            child.stdin.write(marshal.dumps(request | inherited))
        return child

    async def check(self, request: dict[str, object]) -> None:
        """Has a child do all that comes before the program's start."""
        try:
            child = await asyncio.to_thread(self.spawn, "check", request, {})
        except OSError as error:
            raise NotStartedError(f"The shim cannot start a process: {error.strerror}.") from None
        try:
            async with asyncio.timeout(supervisor.START_SECONDS):
                said = await last_words(child)
        except BaseException as error:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(child.wait, 1)
            if isinstance(error, TimeoutError):
                raise NotStartedError(supervisor.NO_ANSWER) from None
            raise
        if await asyncio.to_thread(child.wait):
            raise NotStartedError(said or "The process that checks the job was killed.")


def request_for(launch: Launch, cgroups: JobCgroups | None = None) -> dict[str, object]:
    """The fields of a `program.Request` that describe the job."""
    return {
        "command": [_encoded(word) for word in launch.command],
        "directory": _encoded(launch.directory),
        "environment": {_encoded(name): _encoded(value) for name, value in launch.environment.items()},
        "umask": launch.umask & 0o777,
        "account": launch.account,
        "time_limit_seconds": launch.time_limit_seconds,
        "grace_seconds": launch.grace_seconds,
        "cgroups": cgroups.paths if cgroups else [],
        "fenced_devices": cgroups.fenced_devices if cgroups else [],
    }


async def last_words(child: Child) -> str:
    """Waits until the child closes its output, and returns the last line of that."""
    assert child.stdout
    with child.stdout:
        said = await read_to_end(child.stdout.fileno())
    return printable(said.decode(errors="replace").strip().rpartition("\n")[2][:300])


async def read_to_end(pipe: int) -> bytes:
    os.set_blocking(pipe, False)
    loop, is_ready, data = asyncio.get_running_loop(), asyncio.Event(), b""
    loop.add_reader(pipe, is_ready.set)
    try:
        while True:
            try:
                if not (more := os.read(pipe, 4096)):
                    return data
                data += more
            except BlockingIOError:
                is_ready.clear()
                await is_ready.wait()
    finally:
        loop.remove_reader(pipe)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
