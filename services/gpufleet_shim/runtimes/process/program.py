"""Turns a supervisor's child into the job's program. A supervisor imports it."""

# ruff: noqa: PTH113, PTH118, PTH123, PTH208
import _signal  # type: ignore[import-not-found]
import errno
import os
import pwd
import resource

from gpufleet_shim.runtimes.process import members

# Without the import of `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

CANNOT_RUN = 126
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
# Data loaders need more than the usual 1024, and some programs close every possible descriptor.
_OPEN_FILES = 65536
_ADVICE = "An admin can name another with `gpufleet user set USER --account NAME`."


class RefusalError(Exception):
    """The text is for anyone who may read the fleet."""


class Request:
    """What the shim sends to a supervisor, through a pipe. `spawning.py` builds it."""

    command: list[bytes]
    directory: bytes
    environment: dict[bytes, bytes]
    umask: int
    account: str | None
    time_limit_seconds: float | None
    grace_seconds: float
    cgroups: list[str]
    supervisor_cgroups: list[str]
    # The device nodes that the cgroups must keep it from opening.
    fenced_devices: list[str]
    # The execution's folder, and the descriptors of its files that the supervisor inherits.
    folder: str
    status: int
    alive: int
    control: int
    door: int
    # The standard input, output and error of an interactive job, whose log the shim writes.
    stdio: list[int]

    def __init__(self, fields: dict[str, object]) -> None:
        vars(self).update(fields)


def fork(run: "Callable[[], int]") -> int:
    """Starts a child with a session of its own and its signals blocked. It exits with `run`'s result."""
    # So that none of this process's handlers swallows a signal that is meant for the child.
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
    try:
        if not (pid := os.fork()):
            status = CANNOT_RUN
            try:
                os.setsid()
                status = run()
            finally:
                os._exit(status)
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    return pid


def take_stdio(files: list[int], keeping: int) -> None:
    """Closes all other descriptors. A terminal becomes the session's controlling one."""
    for standard, file in enumerate(files):
        os.dup2(file, standard)
    for file in map(int, os.listdir("/proc/self/fd")):
        if file > 2 and file != keeping:
            os.closerange(file, file + 1)
    if os.isatty(0):
        os.close(os.open("/proc/self/fd/0", os.O_RDWR))


def confine(request: Request) -> None:
    try:
        for cgroup in request.cgroups:
            members.join_cgroup(cgroup)
    except OSError as error:
        raise RefusalError(f"The job cannot be put in its cgroup: {error.strerror}.") from None
    for device in request.fenced_devices:
        try:
            os.close(os.open(device, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
        except OSError:
            continue
        raise RefusalError(f"The kernel lets a job open {device}, though its cgroup forbids that.")


def enter(request: Request, pipes: tuple[int, ...] = ()) -> None:
    """Drops root for a user's job, and only then touches what the submitter chose."""
    _reset_limits()
    if request.account is not None:
        become(request.account, pipes)
    os.umask(request.umask)
    try:
        os.chdir(request.directory)
    except (FileNotFoundError, NotADirectoryError):
        raise RefusalError("The job's folder does not exist.") from None
    except OSError as error:
        who = "The shim's account" if request.account is None else f"The account {request.account}"
        raise RefusalError(f"{who} cannot enter the job's folder: {error.strerror}.") from None


def reset_signals() -> None:
    _signal.set_wakeup_fd(-1)
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def execute(request: Request) -> int:
    """Returns only if the program cannot be run, with the status that a shell gives then."""
    name = request.command[0]
    folders = request.environment.get(b"PATH", _DEFAULT_PATH).split(b":")
    status, reason = 127, "command not found"
    for path in [name] if b"/" in name else [os.path.join(folder or b".", name) for folder in folders]:
        try:
            _execute_file(path, request)
        except OSError as error:
            is_missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
            if name and (os.path.isfile(path) or (b"/" in name and not is_missing)):
                status, reason = (
                    CANNOT_RUN,
                    "its interpreter was not found" if is_missing else str(error.strerror),
                )
    os.write(2, b"gpufleet: cannot run %s: %s\n" % (name[:1000], reason.encode()))
    return status


def _execute_file(path: bytes, request: Request) -> None:
    try:
        os.execve(path, request.command, request.environment)
    except OSError as error:
        # As in a shell, a text without `#!` is a script.
        if error.errno != errno.ENOEXEC or b"\0" in _first_bytes(path):
            raise
        os.execve("/bin/sh", [b"/bin/sh", path, *request.command[1:]], request.environment)


def _first_bytes(path: bytes) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(128)


def become(account: str, pipes: tuple[int, ...] = ()) -> None:
    try:
        entry = pwd.getpwnam(account)
    except (KeyError, ValueError):
        raise RefusalError(f"There is no account {account}, which the job would run as. {_ADVICE}") from None
    if entry.pw_uid == 0:
        raise RefusalError(f"The account {account} has uid 0, and no user's job runs as root. {_ADVICE}")
    try:
        for pipe in pipes:
            # Otherwise it could not open /dev/stdout.
            os.fchown(pipe, entry.pw_uid, entry.pw_gid)
        os.initgroups(entry.pw_name, entry.pw_gid)
        os.setresgid(entry.pw_gid, entry.pw_gid, entry.pw_gid)
        os.setresuid(entry.pw_uid, entry.pw_uid, entry.pw_uid)
    except OSError as error:
        raise RefusalError(f"The shim cannot act as the account {account}: {error.strerror}.") from None


def _reset_limits() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES), hard))
    # A unit may shield the shim from the OOM killer, which must not shield its jobs.
    if members.read("/proc/self/oom_score_adj").startswith(b"-"):
        members.write("/proc/self/oom_score_adj", "0")
