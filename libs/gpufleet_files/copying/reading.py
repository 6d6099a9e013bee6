"""Reads an archive from someone who is not trusted, and passes on only entries that stay in its folder.

tarfile's `data` filter is not used. It changes modes, drops setuid bits silently, and judges links by what is
on the disk, which chains of links have got round. These rules need only the entries themselves.
"""

import itertools
import stat
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpufleet_files.copying.packing import MAX_DEPTH
from gpufleet_rpc.errors import FailedPreconditionError, UnavailableError, quoted

MAX_HEADER_BYTES = 2**16
MOST_TOLD = 20
_CUT = "The copy was cut off before its end."
_DAMAGED = "The archive is damaged."


class Entry(NamedTuple):
    """A file, a folder or a link. Its content can be read until the next entry is."""

    # Its path beneath the archive's first entry, so empty for that one.
    parts: tuple[str, ...]
    # Its mode has only the permissions.
    info: tarfile.TarInfo
    content: Iterator[memoryview]
    # For a hard link, the `parts` of its file.
    original: tuple[str, ...]


def entries(chunks: Iterable[bytes | memoryview], skipped: list[str] | None = None) -> Iterator[Entry]:
    """Each entry's folder comes before it, and is no link. It ends only once the archive has proved whole.

    With `skipped`, what is unsafe is noted there and left out.
    """
    stream = _Stream(iter(chunks))
    top: tuple[str, ...] | None = None
    folder: tuple[str, ...] | None = None
    for info in _members(stream):
        if is_first := top is None:
            top = _parts(info.name, ())
        parts = _parts(info.name, top or ())
        if not is_first and (folder is None or not parts or parts[:-1] != folder[: len(parts) - 1]):
            raise FailedPreconditionError(
                f"In the archive, {quoted(info.name)} follows no folder of its own."
            )
        if len(parts) >= MAX_DEPTH:
            raise FailedPreconditionError(f"{quoted(info.name)} lies more than {MAX_DEPTH} folders deep.")
        folder = parts if info.isdir() else None if is_first else parts[:-1]
        if danger := _danger(info, len(parts)):
            _skip_or_refuse(info, danger, skipped, is_first)
            continue
        info.mode &= 0o777
        original = _parts(info.linkname, top or ()) if info.islnk() else ()
        if info.islnk() and not original:
            raise FailedPreconditionError(_DAMAGED)
        yield Entry(parts, info, stream.pieces(info.size if info.isreg() else 0), original)
    if top is None:
        raise FailedPreconditionError("The archive is empty.")
    stream.drain()


def _members(stream: "_Stream") -> Iterator[tarfile.TarInfo]:
    archive: Any = None
    while True:
        stream.header_bytes_left = MAX_HEADER_BYTES
        try:
            archive = archive or tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
            info = archive.next()
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
            raise FailedPreconditionError(_DAMAGED) from None
        # tarfile takes a damaged header for the end.
        if info is None and stream.last_read == bytes(tarfile.BLOCKSIZE):
            return
        if info is None or info.size < 0 or info.sparse is not None or "\0" in info.name + info.linkname:
            raise FailedPreconditionError(_DAMAGED)
        archive.members.clear()
        archive.pax_headers.clear()
        yield info


def _parts(name: str, top: tuple[str, ...]) -> tuple[str, ...]:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or ".." in parts or parts[: len(top)] != top:
        raise FailedPreconditionError(
            f"In the archive, {quoted(name)} leads out of the folder that is copied."
        )
    return parts[len(top) :]


def _danger(info: tarfile.TarInfo, depth: int) -> str:
    if info.issym():
        steps = [step for step in info.linkname.split("/") if step not in ("", ".")]
        # After a name, which may be a link too, `..` could lead anywhere.
        descent = list(itertools.dropwhile(lambda step: step == "..", steps))
        if info.linkname.startswith("/") or ".." in descent or len(steps) - len(descent) > max(depth - 1, 0):
            return f"is a link to {quoted(info.linkname)}, which leads out of the folder that is copied"
    elif info.isreg() or info.islnk():
        if info.mode & (stat.S_ISUID | stat.S_ISGID):
            return "has a setuid or setgid bit"
    elif not info.isdir():
        return "is a device or a pipe"
    return ""


def _skip_or_refuse(info: tarfile.TarInfo, danger: str, skipped: list[str] | None, is_first: bool) -> None:
    said = f"{quoted(info.name)} {danger}."
    if is_first:
        raise FailedPreconditionError(
            f"{said} --follow-link copies what it leads to." if info.issym() else said
        )
    if skipped is None:
        raise FailedPreconditionError(f"{said} Nothing was copied. --skip-unsafe leaves such entries out.")
    if len(skipped) <= MOST_TOLD:
        skipped.append(f"{said} It was left out." if len(skipped) < MOST_TOLD else "More were left out.")


class _Stream:
    """The file from which tarfile reads headers. It goes only forward, and content bypasses tarfile."""

    def __init__(self, chunks: Iterator[bytes | memoryview]) -> None:
        self._chunks, self._rest, self._position = chunks, memoryview(b""), 0
        self.header_bytes_left, self.last_read = 0, b""

    def pieces(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            while not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    raise UnavailableError(_CUT)
                self._rest = memoryview(chunk)
            piece, self._rest = self._rest[:size], self._rest[size:]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.header_bytes_left:
            raise tarfile.ReadError
        self.header_bytes_left -= size
        self.last_read = b"".join(self.pieces(size))
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError
        for _ in self.pieces(position - self._position):
            pass

    def drain(self) -> None:
        """Reads the second closing block. After it, the sender may still report a failure."""
        for _ in itertools.chain(self.pieces(tarfile.BLOCKSIZE), self._chunks):
            pass
