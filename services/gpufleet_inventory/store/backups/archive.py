"""Reads and writes backup files, each a zip of an SQLite database and the keys.

The database's migrations apply to a backup too.
"""

import errno
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from gpufleet_rpc import defaults
from gpufleet_rpc.errors import FailedPreconditionError

# By their places in the state folder.
AUTHORITY_FILES = ("keys/ca.key", defaults.AUTHORITY)
KEY_FILES = (*AUTHORITY_FILES, "keys/tunnel.key", defaults.ADMIN_TOKEN)
MAX_KEY_BYTES = 2**20

_FORMAT_FILE, _FORMAT = "gpufleet-backup", b"1\n"
_DATABASE = "inventory.db"


def pack(file: IO[bytes], database: Path, keys: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {_FORMAT_FILE: _FORMAT, **keys}.items():
            archive.writestr(name, data)
        # Last, so that a directory that is cut short cannot pass for one with fewer keys.
        archive.write(database, _DATABASE)


def unpack(file: IO[bytes], database: Path) -> dict[str, bytes]:
    """Writes the database, and returns the keys. Every byte has passed its checksum by then."""
    try:
        with zipfile.ZipFile(file) as archive:
            if any(
                member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                for member in archive.infolist()
            ):
                raise damaged()
            if _read(archive, _FORMAT_FILE) != _FORMAT:
                raise FailedPreconditionError(
                    "The backup is from a newer release. Upgrade gpufleet to restore it."
                )
            names = set(archive.namelist()) - {_FORMAT_FILE, _DATABASE}
            if not names.issubset(KEY_FILES):
                raise damaged()
            keys = {name: _read(archive, name) for name in KEY_FILES if name in names}
            if archive.getinfo(_DATABASE).file_size > shutil.disk_usage(database.parent).free:
                raise FailedPreconditionError(
                    f"The backup is too large to unpack in {tempfile.gettempdir()}. Set TMPDIR."
                )
            with archive.open(_DATABASE) as packed, database.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
            return keys
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, ValueError, RuntimeError):
        raise damaged() from None
    except OSError as error:
        # A seek to before the start.
        if error.errno == errno.EINVAL:
            raise damaged() from None
        raise


def damaged() -> FailedPreconditionError:
    return FailedPreconditionError("The file is not a whole backup of gpufleet, so nothing was changed.")


@contextmanager
def creating(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, and only its owner can read it."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".gpufleet-") as folder:
        draft = Path(folder, "draft")
        draft.touch(0o600)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).file_size > MAX_KEY_BYTES:
        raise damaged()
    return archive.read(name)
