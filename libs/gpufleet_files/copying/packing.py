"""Turns a file or a folder into an archive. Whoever unpacks it decides what is safe."""

import os
import stat
import tarfile
from collections.abc import Generator, Iterable, Iterator

from gpufleet_files.copying import paths
from gpufleet_rpc.errors import FailedPreconditionError, quoted

CHUNK_BYTES = 2**19
MAX_DEPTH = 200
# Past this many, further names of one file are sent as files of their own.
MAX_HARD_LINKS = 100_000
END = bytes(2 * tarfile.BLOCKSIZE)
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}

Piece = bytes | memoryview


def pack(source: str, *, follow_link: bool = False) -> Generator[bytes, None, None]:
    """Raises at once if there is no such source. The archive gets its end only if all of it could be read."""
    with paths.explained("read", source):
        status = os.stat(source, follow_symlinks=follow_link)
    if stat.S_ISSOCK(status.st_mode):
        raise FailedPreconditionError(f"{quoted(source)} is a socket, which cannot be copied.")

    def pieces() -> Iterator[Piece]:
        yield from _pieces(source, (paths.name_of(source) or ".",), status, {})
        yield END

    return chunked(pieces())


def header(info: tarfile.TarInfo) -> bytes:
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def chunked(pieces: Iterable[Piece]) -> Generator[bytes, None, None]:
    """Joins small pieces, as each message has its cost. No piece may be larger than a chunk."""
    waiting, size = list[Piece](), 0
    for piece in pieces:
        if size + len(piece) > CHUNK_BYTES:
            yield b"".join(waiting)
            waiting, size = [], 0
        if piece:
            waiting.append(piece)
            size += len(piece)
    yield b"".join(waiting)


def _pieces(
    path: str, parts: tuple[str, ...], status: os.stat_result, first_names: dict[tuple[int, int], str]
) -> Iterator[Piece]:
    if len(parts) > MAX_DEPTH:
        raise FailedPreconditionError(f"{quoted(path)} lies more than {MAX_DEPTH} folders deep.")
    info = tarfile.TarInfo("/".join(parts))
    info.type, info.mode = _TYPES[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
    info.mtime, inode = int(status.st_mtime), (status.st_dev, status.st_ino)
    with paths.explained("read", path):
        if info.issym():
            info.linkname = os.readlink(path)
        elif info.isreg() and inode in first_names:
            info.type, info.linkname = tarfile.LNKTYPE, first_names[inode]
        elif info.isreg():
            info.size = status.st_size
            if status.st_nlink > 1 and len(first_names) < MAX_HARD_LINKS:
                first_names[inode] = info.name
        yield header(info)
        if info.isreg():
            yield from _content(path, info.size)
        elif info.isdir():
            for name, child in _children(path):
                yield from _pieces(os.path.join(path, name), (*parts, name), child, first_names)


def _children(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as found:
        for entry in found:
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            # A copy into its own source must not read what it writes.
            if not (stat.S_ISSOCK(status.st_mode) or entry.name.startswith(paths.STAGING_PREFIX)):
                yield entry.name, status


def _content(path: str, size: int) -> Iterator[Piece]:
    """A file that grows meanwhile, such as a log, is sent as long as it was."""
    file, left = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), size
    try:
        is_file = stat.S_ISREG(os.fstat(file).st_mode)
        while is_file and left and (data := os.read(file, min(left, CHUNK_BYTES))):
            left -= len(data)
            yield data
    finally:
        os.close(file)
    if left:
        raise FailedPreconditionError(f"{quoted(path)} became shorter while it was read. Try again.")
    yield padding(size)
