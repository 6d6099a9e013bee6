"""The process that runs one job, writes its log, ends its descendants and records how it ended.

It outlives the shim and the shim's files, so it imports all that it needs at once. One starts for every job,
so it and its modules avoid those that take milliseconds to import: `typing`, `contextlib`, `signal`, `json`
and `ctypes`. It reads a request from standard input, and closes standard output once the program has started
or never will. The shim knows that it is gone when the FIFO `alive` has no writer.
"""

# ruff: noqa: PTH103
import _ctypes
import _signal  # type: ignore[import-not-found]
import errno
import marshal
import os
import select
import sys
import time

from gpufleet_shim.runtimes.log_writer import LogWriter
from gpufleet_shim.runtimes.process import members, program, status_file
from gpufleet_shim.runtimes.process.guests import Guests
from gpufleet_shim.runtimes.process.program import RefusalError, Request

# An account's directory or a folder may be on a server that does not answer.
START_SECONDS = 30.0
NO_ANSWER = f"The job's account, folder or program did not answer within {START_SECONDS:.0f} seconds."
# The longest grace of what a program leaves behind when it exits by itself.
LEFTOVER_GRACE_SECONDS = 2.0
# A process that is stuck in a driver may outlast SIGKILL for hours.
_KILL_AGAIN_SECONDS, _LONGEST_KILL_AGAIN_SECONDS = 0.01, 1.0
_LONGEST_POLL_SECONDS = 3600.0
_READ_BYTES = 2**16
# A pipe holds at most 1 MiB unless root enlarges it.
_LAST_READS = 64
_PR_SET_CHILD_SUBREAPER = 36
_NEVER = float("inf")


def main() -> None:
    request = Request(marshal.loads(sys.stdin.buffer.read()))
    try:
        _leave_unit(request.supervisor_cgroups)
        if sys.argv[1] == "check":
            program.confine(request)
            program.enter(request)
        else:
            _Supervisor(request).run()
    except RefusalError as refusal:
        os.write(1, str(refusal).encode())
        os._exit(1)
    os._exit(0)


class _Supervisor:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._log = LogWriter(request.folder)
        self._poll = select.poll()
        self._guests = Guests(request, self._poll)
        self._pid = 0
        self._exit_code: int | None = None
        # The first reason to end the job, as a value of `Outcome`.
        self._outcome = self._message = ""
        self._start_deadline = time.monotonic() + START_SECONDS
        self._expiry = self._kill_time = _NEVER
        self._kill_pause = _KILL_AGAIN_SECONDS
        self._was_terminated = False

    def run(self) -> None:
        _become_subreaper()
        self._watch_signals()
        self._fork()
        while self._reap():
            self._act_on_time()
            self._read_ready()
        while members.in_cgroups(self._request.cgroups):
            self._kill()
            time.sleep(self._kill_pause)
        self._drain()
        self._record()
        members.remove_cgroups(self._request.cgroups)

    def _watch_signals(self) -> None:
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGHUP, _signal.SIG_IGN)
        for number in (_signal.SIGTERM, _signal.SIGINT):
            _signal.signal(number, self._note_termination)

    def _note_termination(self, *_: object) -> None:
        self._was_terminated |= self._exit_code is None

    def _fork(self) -> None:
        request, (report, report_end) = self._request, os.pipe()
        # Whether each is standard error.
        self._outputs: dict[int, bool] = {}
        if not (stdio := request.stdio):
            (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
            stdio = [os.open(os.devnull, os.O_RDONLY), stdout_end, stderr_end]
            self._outputs = {stdout: False, stderr: True}
        identity = members.Process(os.getpid()).identity
        self._pid = program.fork(lambda: _run_child(request, identity, stdio, report_end))
        for end in {*stdio, report_end}:
            os.close(end)
        # It closes when the child becomes the program. Before that it may give the reason why not.
        self._report = report
        for pipe in (report, *self._outputs, request.control, self._signals):
            os.set_blocking(pipe, False)
            self._poll.register(pipe, select.POLLIN)

    def _reap(self) -> bool:
        """Returns whether any descendant is left. Orphans become children of a subreaper."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(child[1])
                code = code if code >= 0 else 128 - code
                if child[0] == self._pid and self._exit_code is None:
                    self._exit_code = code
                self._guests.note_exit(child[0], code)
        except ChildProcessError:
            return False
        return True

    def _act_on_time(self) -> None:
        now, grace = time.monotonic(), self._request.grace_seconds
        if self._exit_code is not None:
            self._end("exited", min(grace, LEFTOVER_GRACE_SECONDS))
        elif self._was_terminated:
            self._end("lost", grace)
        elif now >= self._expiry:
            self._end("timed_out", grace)
        elif now >= self._start_deadline:
            self._start_deadline = _NEVER
            self._refuse(NO_ANSWER)
        if now >= self._kill_time:
            self._kill()
        self._guests.kill_overdue()

    def _kill(self) -> None:
        members.kill(self._members(), self._request.cgroups)
        self._kill_time = time.monotonic() + self._kill_pause
        self._kill_pause = min(2 * self._kill_pause, _LONGEST_KILL_AGAIN_SECONDS)

    def _end(self, outcome: str, grace: float) -> None:
        self._expiry = _NEVER
        if not self._outcome:
            self._outcome, self._kill_time = outcome, time.monotonic() + grace
            pids = self._members()
            # The program first, or a shell could see its children end and go on as if they were done.
            members.send(pids & {self._pid}, _signal.SIGTERM)
            members.send(pids - {self._pid}, _signal.SIGTERM)
            members.send(pids, _signal.SIGCONT)

    def _refuse(self, reason: str) -> None:
        self._outcome, self._message, self._kill_time = "refused", reason, 0.0

    def _members(self) -> set[int]:
        return members.descendants(os.getpid()) | members.in_cgroups(self._request.cgroups)

    def _read_ready(self) -> None:
        """Reads each pipe at most once, so that no flood delays a stop or the time limit."""
        due = min(self._start_deadline, self._expiry, self._kill_time, self._guests.kill_time)
        ready = self._poll.poll(1000 * max(0.0, min(due - time.monotonic(), _LONGEST_POLL_SECONDS)))
        # The door first, as a new descriptor could take the number of one that is closed below.
        for pipe, _ in sorted(ready, key=lambda event: event[0] != self._request.door):
            if pipe == self._report:
                self._read_report()
            elif pipe in self._outputs:
                self._copy(pipe)
            elif pipe == self._request.door:
                self._guests.admit(is_open=not self._outcome)
            elif pipe not in (self._request.control, self._signals):
                self._guests.hang_up(pipe)
            elif os.read(pipe, _READ_BYTES) and pipe == self._request.control:
                self._reap()
                if self._exit_code is None:
                    self._end("stopped", self._request.grace_seconds)

    def _read_report(self) -> None:
        reason = os.read(self._report, _READ_BYTES)
        self._poll.unregister(self._report)
        self._report, self._start_deadline = -1, _NEVER
        if reason:
            self._refuse(reason.decode(errors="replace"))
        elif self._outcome != "refused":
            if self._request.time_limit_seconds is not None:
                self._expiry = time.monotonic() + self._request.time_limit_seconds
            nothing = os.open(os.devnull, os.O_RDWR)
            for standard in range(3):
                os.dup2(nothing, standard)

    def _copy(self, pipe: int) -> bool:
        """Returns whether there may be more."""
        try:
            data = os.read(pipe, _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self._log.write(self._outputs[pipe], data)
        else:
            self._poll.unregister(pipe)
            del self._outputs[pipe]
        return bool(data)

    def _drain(self) -> None:
        """Does not wait for the pipes to close, as the job may have handed them to an outsider."""
        if self._report >= 0:
            self._read_report()
        for pipe in list(self._outputs):
            for _ in range(_LAST_READS):
                if not self._copy(pipe):
                    break

    def _record(self) -> None:
        end_time, outcome, message = time.time(), self._outcome or "exited", self._message
        if outcome == "lost" or (outcome == "exited" and self._was_terminated):
            outcome, message = "lost", "Its supervisor was told to end, as when the host shuts down."
        elif outcome == "exited" and self._exit_code and any(map(_ran_out_of_memory, self._request.cgroups)):
            outcome = "out_of_memory"
        self._log.close()
        if self._log.has_failed:
            message = f"{message} Some of its output is lost, as the disk was full or failed.".strip()
        # A program that saves its work and exits with 0 at a shutdown has not succeeded.
        exit_code = None if outcome in ("refused", "lost") else self._exit_code
        result: dict[str, object] = {"outcome": outcome, "time": end_time, "exit_code": exit_code}
        while True:
            try:
                status_file.write(self._request.status, status_file.RESULT, result | {"message": message})
                os.fdatasync(self._request.status)
                return
            except OSError as error:
                # A file system that copies on write needs room even to overwrite.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                time.sleep(1)


def _run_child(request: Request, supervisor: str, stdio: list[int], report: int) -> int:
    try:
        # While this process holds `alive`, the shim waits. So it never misses a program that may yet run.
        start = {"time": time.time(), "process": members.Process(os.getpid()).identity}
        status_file.write(request.status, status_file.START, start | {"supervisor": supervisor})
        program.reset_signals()
        program.confine(request)
        program.take_stdio(stdio, keeping=report)
        program.enter(request, pipes=(0, 1, 2) if request.stdio else (1, 2))
        return program.execute(request)
    except RefusalError as refusal:
        os.write(report, str(refusal).encode())
    except Exception as error:
        reason = error.strerror if isinstance(error, OSError) else type(error).__name__
        os.write(report, f"The job's process cannot be set up: {reason}.".encode())
    return program.CANNOT_RUN


def _leave_unit(cgroups: list[str]) -> None:
    for cgroup in cgroups:
        # Any shim removes this cgroup when it finds it empty.
        for attempts_left in reversed(range(10)):
            try:
                os.makedirs(cgroup, exist_ok=True)
                members.join_cgroup(cgroup)
                break
            except OSError as error:
                if not attempts_left:
                    raise RefusalError(f"A supervisor cannot enter {cgroup}: {error.strerror}.") from None


def _ran_out_of_memory(cgroup: str) -> bool:
    words = (members.read(f"{cgroup}/memory.events") or members.read(f"{cgroup}/memory.oom_control")).split()
    counts = dict(zip(words[::2], words[1::2], strict=False))
    # Only cgroup v2 has `oom`, which tells its own limit from the whole host's.
    return counts.get(b"oom_kill", b"0") != b"0" and counts.get(b"oom") != b"0"


def _become_subreaper() -> None:
    """Calls `prctl` without the package `ctypes`, whose import would add 4 ms to every job."""

    class Int(_ctypes._SimpleCData):  # type: ignore[type-arg]
        _type_ = "i"

    class Function(_ctypes.CFuncPtr):
        _flags_, _restype_ = _ctypes.FUNCFLAG_CDECL, Int

    class Libc:
        _handle = _ctypes.dlopen(None)  # type: ignore[arg-type]

    if Function(("prctl", Libc))(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):  # type: ignore[arg-type]
        raise RefusalError("The kernel does not let a supervisor adopt a job's orphans.")
