"""Reads the files that a project or a job takes from this machine, and says why any cannot be sent."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from gpufleet.common.v1.build_pb2 import Build, BuildContext
from gpufleet.common.v1.project_pb2 import LocalBind, Project
from gpufleet.common.v1.upload_pb2 import Upload
from gpufleet_files import globs, mounts, scanning
from gpufleet_files.dockerignore import DockerIgnore
from gpufleet_files.gitignore import GitIgnore
from gpufleet_files.manifest import Entry, Manifest
from gpufleet_files.scanning import Snapshot, TooLargeError
from gpufleet_rpc.errors import (
    FailedPreconditionError,
    GpufleetError,
    InvalidArgumentError,
    ResourceExhaustedError,
    printable,
    quoted,
)

# In files and bytes. A larger bind is read only once a host needs it, as it may be bound in place.
_READ_AT_ONCE = 2000, 2**24
_NOT_READ = "Its files are yet to be read."
_LARGEST_DOCKERFILE = 2**18
_FOR_BINDS = (
    "Keep large data such as model weights on the host: copy it there once with rsync and bind its absolute "
    "path, or have the container download it into a named volume. A folder that a volume hides is not sent."
)
_FOR_BUILDS = "Name what the build does not need, such as model weights and data, in `.dockerignore`."
_FOR_JOBS = "Name large data such as model weights in `.gitignore`, and have the job fetch or mount it."


@dataclass(frozen=True)
class Source:
    """Files that can be sent."""

    name: str
    snapshot: Snapshot

    @property
    def upload(self) -> Upload:
        found = self.snapshot.manifest
        return Upload(
            id=found.id, size_bytes=found.size_bytes, file_count=found.file_count, is_file=found.is_file
        )


def for_jobs(path: str, *, gitignore: bool) -> Source:
    with _refusing(path, _FOR_JOBS):
        rules = GitIgnore.of(path) if gitignore and os.path.isdir(path) else None
        advice = "Put a copy in its place, or name it in `.gitignore`."
        return Source(path, _self_contained(path, scanning.listing(path, rules), advice))


class ProjectFiles:
    """A copy of a project with an `Upload` for each of its binds and build contexts."""

    def __init__(self, project: Project) -> None:
        self.project = Project()
        self.project.CopyFrom(project)
        self._sources: dict[str, Source] = {}
        self._binds = [bind for service in self.project.services for bind in service.local_binds]
        running = (service for service in project.services if service.replicas)
        self._hidden = mounts.hidden(MessageToDict(service.engine_config) for service in running)
        self._fill_binds(self._binds, is_hasty=True)
        read_context = functools.cache(lambda *where: self._described(lambda: _context(*where)))
        for service in self.project.services:
            if service.HasField("build"):
                _fill_build(service.build, read_context)

    def source_of(self, wanted: Upload) -> Source:
        if wanted.id not in self._sources:
            raise GpufleetError("A host asks for files that are no part of the project.")
        return self._sources[wanted.id]

    def read_the_rest(self, refusal: GpufleetError, *, has_begun: bool) -> bool:
        """Reads the large binds, if the refusal may be for lack of them. Returns whether to try again."""
        unread = [bind for bind in self._binds if bind.upload.refusal == _NOT_READ]
        # A refusal tells only some of the hosts' reasons.
        is_unplaced = isinstance(refusal, FailedPreconditionError | ResourceExhaustedError) and not has_begun
        if not (unread and (is_unplaced or _NOT_READ in str(refusal))):
            return False
        self._fill_binds(unread, is_hasty=False)
        return True

    def _fill_binds(self, binds: list[LocalBind], *, is_hasty: bool) -> None:
        uploads: dict[str, Upload] = {}
        for bind in binds:
            bind.ClearField("upload")
            if _may_exist(bind.source):
                if bind.source not in uploads:
                    hidden = self._hidden.get(bind.source, ())
                    uploads[bind.source] = self._described(functools.partial(_bind, bind, hidden, is_hasty))
                bind.upload.CopyFrom(uploads[bind.source])

    def _described(self, read: Callable[[], Source]) -> Upload:
        try:
            source = read()
        except GpufleetError as error:
            return Upload(refusal=str(error))
        self._sources[source.upload.id] = source
        return source.upload


def _may_exist(path: str) -> bool:
    try:
        Path(path).stat()
    except (OSError, ValueError) as error:
        return not isinstance(error, FileNotFoundError | ValueError)
    return True


def _bind(bind: LocalBind, hidden: Collection[str], is_hasty: bool) -> Source:
    entries, rules = None, scanning.Hidden(bind.source, hidden)
    with _refusing(bind.name, _FOR_BINDS):
        with contextlib.suppress(*[TooLargeError] * is_hasty):
            entries = scanning.listing(
                bind.source, rules, with_owners=True, most=_READ_AT_ONCE if is_hasty else None
            )
        if entries:
            advice = "Put a copy in its place, bind a folder that holds both, or hide it with a volume."
            return Source(bind.name, _self_contained(bind.source, entries, advice))
    raise InvalidArgumentError(_NOT_READ)


def _context(path: str, dockerfile: str) -> Source:
    name = _from_here(path)
    with _refusing(name, _FOR_BUILDS):
        if os.path.isfile(path):
            raise InvalidArgumentError("A build's context must be a folder.")
        return Source(name, Snapshot(path, scanning.listing(path, DockerIgnore.of(path, dockerfile))))


def _from_here(path: str) -> str:
    """As a bind is named, if it lies below the working folder."""
    with contextlib.suppress(OSError, ValueError):
        if (way := Path(path).relative_to(Path.cwd())).parts:
            return f"./{way}"
    return path


def _fill_build(build: Build, read_context: Callable[[str, str], Upload]) -> None:
    def fill(context: BuildContext, dockerfile: str = "") -> None:
        if context.path:
            context.upload.CopyFrom(read_context(context.path, dockerfile))

    for context in build.additional_contexts.values():
        fill(context)
    if build.dockerfile_inline or not build.context.path:
        fill(build.context)
        return
    folder = Path(build.context.path)
    # Docker takes either spelling of the usual name.
    usual = "dockerfile" if os.path.isfile(folder / "dockerfile") else "Dockerfile"
    name = build.dockerfile or ("Dockerfile" if os.path.isfile(folder / "Dockerfile") else usual)
    try:
        build.dockerfile_inline = _dockerfile(folder / name)
        fill(build.context, name)
    except GpufleetError as error:
        build.context.upload.CopyFrom(Upload(refusal=str(error)))


def _dockerfile(path: Path) -> str:
    if not os.path.isfile(path):
        raise InvalidArgumentError(f"There is no Dockerfile at {quoted(str(path))}.")
    if path.stat().st_size > _LARGEST_DOCKERFILE:
        raise InvalidArgumentError(f"The Dockerfile {quoted(str(path))} is larger than 256 KiB.")
    if not (text := (globs.read(os.fsencode(path)) or b"").decode(errors="replace")).strip():
        raise InvalidArgumentError(f"The Dockerfile {quoted(str(path))} is empty.")
    return text


def _self_contained(top: str, listed: list[Entry], advice: str) -> Snapshot:
    entries = list(scanning.with_relative_links(top, listed))
    try:
        Manifest(entries).check_links()
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{error} {advice}") from None
    return Snapshot(top, entries)


@contextlib.contextmanager
def _refusing(name: str, if_too_large: str) -> Iterator[None]:
    try:
        yield
    except GpufleetError as error:
        advice = f" {if_too_large}" if isinstance(error, TooLargeError) else ""
        what = printable(name if name.strip("./") else f"The folder {name}")
        raise InvalidArgumentError(f"{what} cannot be sent. {error}{advice}") from None
