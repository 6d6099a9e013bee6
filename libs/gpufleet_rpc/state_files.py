"""Private, durable files in a state folder."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpufleet_rpc.errors import FailedPreconditionError


def write_durably(path: Path, data: bytes) -> None:
    """After a crash the file is whole, old or new. Only its owner can read it."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=_open_private) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_or_make(path: Path, make: Callable[[], bytes]) -> bytes:
    """Of several processes that find no file, one makes it and all read the same."""
    make_folder(path.parent)
    try:
        if not path.exists():
            draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
            write_durably(draft, make())
            with suppress(FileExistsError):
                path.hardlink_to(draft)
            draft.unlink()
            _sync_folder(path.parent)
        return path.read_bytes()
    except OSError as error:
        raise FailedPreconditionError(f"Cannot use {path}: {error.strerror}.") from None


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise FailedPreconditionError(f"Cannot use the folder {folder}: {reason}.") from None


@contextmanager
def exclusive(lock: Path, refusal: str) -> Iterator[None]:
    """Holds a lock that the kernel drops when the process ends, however it ends."""
    make_folder(lock.parent)
    try:
        descriptor = _open_private(lock, os.O_RDWR | os.O_CREAT)
    except OSError as error:
        raise FailedPreconditionError(f"Cannot write to {lock.parent}: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FailedPreconditionError(refusal) from None
        yield
    finally:
        os.close(descriptor)


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
