"""Starts the commands of `exec` as children of a job's supervisor, which imports it.

Only the supervisor has the job's environment, and as its descendants they end with the job. The shim sends a
datagram with four descriptors: a connection, and the command's standard input, output and error. Over the
connection come the command, and in return its exit status. Closing it hangs up on the command.
"""

# ruff: noqa: PTH118, SIM105
import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import time

from gpufleet_shim.runtimes.process import members, program
from gpufleet_shim.runtimes.process.program import RefusalError, Request

# From SIGHUP to SIGKILL.
HANG_UP_SECONDS = 2.0
_DESCRIPTORS = 4


class Guests:
    """The commands that one supervisor has started beside its job's program."""

    def __init__(self, request: Request, poll: "select.poll") -> None:
        self._request, self._poll = request, poll
        self._door = _socket.socket(fileno=request.door)
        # Each by its pid, which is also that of its process group.
        self._connections: dict[int, int] = {}
        self._kill_times: dict[int, float] = {}
        poll.register(request.door, select.POLLIN)

    @property
    def kill_time(self) -> float:
        return min(self._kill_times.values(), default=float("inf"))

    def admit(self, *, is_open: bool) -> None:
        """Call it when the door can be read. One that is turned away gets no exit status."""
        _, attached, _, _ = self._door.recvmsg(1, _socket.CMSG_SPACE(4 * _DESCRIPTORS))
        files = [file for _, _, data in attached for file in memoryview(data).cast("i")]
        try:
            if is_open and len(files) == _DESCRIPTORS:
                pid = program.fork(lambda: _run(self._request, files[0], files[1:]))
                self._connections[pid] = files.pop(0)
                # Only for its closing, as the child reads from it.
                self._poll.register(self._connections[pid], 0)
        except OSError:
            pass
        for file in files:
            os.close(file)

    def hang_up(self, connection: int) -> None:
        """Call it when the shim has closed a connection."""
        for pid in [pid for pid, known in self._connections.items() if known == connection]:
            self._forget(pid)
            self._kill_times[pid] = time.monotonic() + HANG_UP_SECONDS
            _signal_group(pid, _signal.SIGHUP, _signal.SIGCONT)

    def note_exit(self, pid: int, exit_code: int) -> None:
        if pid in self._connections:
            try:
                os.write(self._connections[pid], bytes([exit_code]))
            except OSError:
                pass
            self._forget(pid)

    def kill_overdue(self) -> None:
        for pid in [pid for pid, due in self._kill_times.items() if due <= time.monotonic()]:
            del self._kill_times[pid]
            _signal_group(pid, _signal.SIGKILL)

    def _forget(self, pid: int) -> None:
        connection = self._connections.pop(pid)
        self._poll.unregister(connection)
        os.close(connection)


def _signal_group(leader: int, *numbers: int) -> None:
    """In one step, or a shell could see its child end and go on, and a fork could slip through."""
    targets = set()
    # Only if it has a descendant, as the number may be another group's by now.
    for pid in members.descendants(os.getpid()):
        try:
            if os.getpgid(pid) == leader:
                targets = {-leader}
                break
            if pid == leader:
                # It has yet to make its group.
                targets = {leader}
        except OSError:
            pass
    for number in numbers:
        members.send(targets, number)


def _run(request: Request, connection: int, stdio: list[int]) -> int:
    program.reset_signals()
    program.take_stdio(stdio, keeping=connection)
    with open(connection, "rb") as file:
        request.command, variables, directory = marshal.loads(file.read())
    if directory:
        request.directory = request.environment[b"PWD"] = os.path.join(request.directory, directory)
    request.environment.update(variables)
    try:
        program.confine(request)
        program.enter(request, pipes=(0, 1, 2))
    except RefusalError as refusal:
        reason = str(refusal).encode().replace(b"job's folder", b"folder " + request.directory)
        os.write(2, b"gpufleet: %s\n" % reason)
        return program.CANNOT_RUN
    return program.execute(request)
