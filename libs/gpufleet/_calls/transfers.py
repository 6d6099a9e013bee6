"""The calls that reach the files and the ports of a job or a container."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from gpufleet._calls.base import Calls
from gpufleet_rpc import bulk

if TYPE_CHECKING:
    from gpufleet._forwarding import Forwarding


class TransferCalls(Calls):
    """A part of `Client`. A target is a job's id, a container's name, or a project that has one container."""

    def copy_from(
        self,
        target: str,
        path: str,
        destination: str | os.PathLike[str],
        *,
        node: int = 0,
        follow_link: bool = False,
        skip_unsafe: bool = False,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[str]:
        """Copies a file or a folder to this machine, by the rules of `docker cp`.

        Links that lead out of the folder, devices, pipes and setuid files are refused. With `skip_unsafe`
        they are left out, and the result has a sentence for each. `on_progress` gets the bytes moved so far.
        """
        from gpufleet.inventory.v1.copy_service_pb2 import ReadArchiveRequest, ReadArchiveResponse
        from gpufleet_files.copying import paths, reading, unpacking

        paths.check(destination := os.fspath(destination) or ".")
        request = ReadArchiveRequest(target=target, node=node, path=path, follow_link=follow_link)
        skipped = list[str]()
        parser: Any = bulk.Parser(ReadArchiveResponse)
        with contextlib.closing(self._connection.stream(request, parser)) as replies:
            chunks = _counted((reply.data for reply in replies), on_progress)
            entries = reading.entries(chunks, skipped if skip_unsafe else None)
            unpacking.unpack(entries, destination, paths.name_of(path))
        return skipped

    def copy_to(
        self,
        source: str | os.PathLike[str],
        target: str,
        path: str,
        *,
        node: int = 0,
        follow_link: bool = False,
        skip_unsafe: bool = False,
        on_progress: Callable[[int], None] | None = None,
    ) -> list[str]:
        """The reverse of `copy_from`. It calls `on_progress` in another thread."""
        from gpufleet.inventory.v1.copy_service_pb2 import WriteArchiveRequest, WriteArchiveResponse
        from gpufleet_files.copying import packing, paths

        paths.check(source := os.fspath(source))
        name = os.fsencode(paths.name_of(source))
        first = WriteArchiveRequest(target=target, node=node, path=path, name=name, skip_unsafe=skip_unsafe)
        chunks = _counted(packing.pack(source, follow_link=follow_link), on_progress)
        later: Any = map(bulk.Data.of, chunks)
        [reply] = self._connection.converse(first, later, WriteArchiveResponse)
        return list(reply.skipped)

    def forward(
        self,
        target: str,
        ports: Iterable[tuple[int, int]],
        *,
        node: int = 0,
        on_warning: Callable[[str], None] | None = None,
    ) -> "Forwarding":
        """Carries connections from this machine's loopback to the target, until the result is closed.

        Each pair is a local port, or 0 for any, and a port of the target. The target need not run yet.
        `on_warning` is told, in another thread, why a connection could not be carried.
        """
        from gpufleet._forwarding import Forwarding

        return Forwarding(self._connection, target, node, list(ports), on_warning or (lambda _: None))


def _counted(chunks: Iterable[bytes], on_progress: Callable[[int], None] | None) -> Iterator[bytes]:
    moved = 0
    for chunk in chunks:
        moved += len(chunk)
        if on_progress:
            on_progress(moved)
        yield chunk
