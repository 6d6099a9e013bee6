"""Keeps copies of the paths that projects bind from another machine, and has their containers mount those."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from gpufleet.common.v1.project_pb2 import LocalBind, Progress, Project
from gpufleet.common.v1.upload_pb2 import Upload
from gpufleet.common.v1.user_pb2 import Mount, User
from gpufleet_files import mounts, sizes
from gpufleet_rpc.errors import (
    FailedPreconditionError,
    GpufleetError,
    InvalidArgumentError,
    printable,
    quoted,
)
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.runtimes.containers import ManagedContainer
from gpufleet_shim.runtimes.docker import bind_mounts, engine_config, engine_view, host_paths
from gpufleet_shim.runtimes.docker.bind_mounts import Kept
from gpufleet_shim.runtimes.docker.host_paths import Account
from gpufleet_shim.uploads import bind_plan, store
from gpufleet_shim.uploads.bind_plan import Goal
from gpufleet_shim.uploads.changes import Entries
from gpufleet_shim.uploads.copies import Copies, Copy, Update
from gpufleet_shim.uploads.store import UploadStore, on_disk

# The files and folders of all binds that one deploy changes, whose lists are in memory meanwhile.
MAX_ENTRIES = 500_000
_MOST_NAMED = 5


@dataclass(frozen=True)
class BindPlan:
    """What a deploy does with a project's local binds."""

    # With the paths of this host in its mounts.
    project: Project
    # Who may now mount those paths.
    user: User | None
    notes: list[str] = field(default_factory=list)
    # What is needed, and this host lacks.
    wanted: list[Upload] = field(default_factory=list)
    # By the name of the bind, and those names whose copies change.
    goals: dict[str, Goal] = field(default_factory=dict)
    changing: list[str] = field(default_factory=list)

    @property
    def changes(self) -> bool:
        return bool(self.changing)

    @property
    def changed(self) -> set[str]:
        """The names of the binds through which a container sees a change."""
        changing = set(self.changing)
        return {name for name, goal in self.goals.items() if changing & {name, *goal.inner.values()}}


class SentBinds:
    """The copies of all projects. Call a project's methods while holding its lock."""

    def __init__(self, state_dir: Path, uploads: UploadStore, engine_url: str) -> None:
        self._folder, self._uploads, self._engine_url = state_dir / "binds", uploads, engine_url
        self._kept = self._list()

    def kept(self) -> list[tuple[str, str, str]]:
        """The project, the name of the user and the name of the bind, for each copy."""
        return self._kept

    async def plan(
        self, project: Project, user: User | None, containers: Collection[ManagedContainer] = ()
    ) -> BindPlan:
        """It changes nothing, and refuses a bind that cannot be sent. `containers` are the project's."""
        if not (binds := _by_name(project)):
            return BindPlan(project, user)
        user_name = user.name if user else ""
        copies = self._copies(project.name, user_name)
        state_dir = self._folder.parent
        seen = await on_disk(lambda: engine_view.path_of(state_dir, self._engine_url))
        files, kept = seen / copies.files.relative_to(state_dir), await on_disk(copies.load)
        for name, bind in binds.items():
            _check_sendable(bind, name in kept and name not in (".", "..", "~"))
        services = [service for service in project.services if service.replicas]
        mounted = [mount for service in services for mount in bind_mounts.binds_of(service)]
        names = {bind.source: name for name, bind in binds.items()}
        for name in (names[mount.source] for mount in mounted if not mount.creates):
            if not binds[name].HasField("upload") and name not in kept:
                raise FailedPreconditionError(
                    f"{name} does not exist, and is not to be made. Create it first."
                )
        written = {names[mount.source] for mount in mounted if not mount.is_read_only}
        hidden, account = mounts.hidden(map(engine_config.config_of, services)), user.account if user else ""
        goals = await on_disk(lambda: bind_plan.goals(binds, written, hidden, kept, account))
        _check_moves(
            goals, kept, [one for one in containers if one.record.service in project.disabled_services]
        )

        def changes(name: str) -> bool:
            old, new = kept.get(name), goals[name].copy
            return (
                not old or (old.place, old.basis) != (new.place, new.basis) or copies.has_ended_conflict(old)
            )

        changing = await on_disk(lambda: list(filter(changes, goals)))
        needed = {upload.id: upload for name in changing if (upload := goals[name].upload)}
        paths = {name: str(files / goal.copy.place) for name, goal in goals.items()}
        # An upload that stays in use stays here, so that a later change sends little.
        present = {one.upload.id for one in binds.values() if await self._uploads.has(user_name, one.upload)}
        notes = [_note(bind, paths[name], name in kept, name in changing) for name, bind in binds.items()]
        if not (user or kept) and any(name == project.name and whose for name, whose, _ in self._kept):
            notes.append("These are new copies. Those of the user who deployed it earlier stay as they are.")
        return BindPlan(
            _redirected(project, binds, goals, paths),
            _granted(user, files),
            notes,
            [upload for upload in needed.values() if upload.id not in present],
            goals,
            changing,
        )

    async def apply(
        self, plan: BindPlan, account: Account | None, progress: ProgressStream[Progress]
    ) -> None:
        """All of it or nothing. The change is pending until `commit` or `undo`."""
        if not plan.changes:
            return
        user_name, owner = (
            plan.user.name if plan.user else "",
            (account.uid, account.gid) if account else None,
        )
        updates, uploaded, count = {}, dict[str, Entries](), 0
        for name in plan.changing:
            goal = plan.goals[name]
            if goal.upload and goal.upload.id not in uploaded:
                manifest = await self._uploads.manifest(user_name, goal.upload)
                await on_disk(manifest.check_links)
                if manifest.is_file != goal.upload.is_file:
                    raise InvalidArgumentError(f"The upload for {name} is not what the request says.")
                uploaded[goal.upload.id] = {entry.path: entry for entry in manifest.entries}
            entries = uploaded[goal.upload.id] if goal.upload else {}
            if (count := count + len(entries) * (not goal.way)) > MAX_ENTRIES:
                raise InvalidArgumentError(
                    f"The binds to be sent have more than {MAX_ENTRIES:,} files and folders in all."
                )
            wanted = functools.partial(goal.entries, entries, goals=plan.goals, account=owner)
            updates[name] = Update(goal.copy, wanted, next(iter(goal.outers), None))
        copies = self._copies(plan.project.name, user_name)
        contents = functools.partial(self._uploads.contents, user_name)
        try:
            conflicts = await on_disk(lambda: copies.apply(updates, contents))
        except BaseException:
            await self.undo(plan.project.name)
            raise
        for name, paths in conflicts.items():
            if paths:
                progress.send(Progress(note=_conflict_note(name, paths, plan.goals[name].copy.is_file)))

    async def commit(self, project: str) -> list[str]:
        """Returns what has failed, as `undo` does."""
        return await self._settle(project, Copies.commit)

    async def undo(self, project: str) -> list[str]:
        return await self._settle(project, Copies.undo)

    async def remove(self, project: str, user_name: str) -> list[str]:
        """For an admin, every user's. Returns notes on what stays."""
        notes = []
        for name, user in dict.fromkeys(kept[:2] for kept in self._kept):
            if name == project and user_name in ("", user):
                folder = self._copies(project, user).folder
                with contextlib.suppress(RecursionError):
                    await on_disk(functools.partial(shutil.rmtree, folder, ignore_errors=True))
                if folder.exists():
                    notes.append(f"The shim cannot remove all that containers wrote in {folder}. Root can.")
        self._look_again(project)
        return notes

    async def _settle(self, project: str, settle: Callable[[Copies], None]) -> list[str]:
        failures = []
        for folder in (self._folder / project).glob("*/pending"):
            try:
                await on_disk(functools.partial(settle, Copies(folder.parent)))
            except GpufleetError as error:
                failures.append(f"The files in {folder.parent} may be partly changed. {error}")
            self._look_again(project)
        return failures

    def _look_again(self, project: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / project).rmdir()
        self._kept = [*(kept for kept in self._kept if kept[0] != project), *self._list(project)]

    def _copies(self, project: str, user_name: str) -> Copies:
        return Copies(self._folder / project / store.folder_name(user_name))

    def _list(self, projects: str = "*") -> list[tuple[str, str, str]]:
        return [
            (folder.parent.name, unquote(folder.name.partition("-")[2]), name)
            for folder in sorted(self._folder.glob(f"{projects}/*/"))
            for name in Copies(folder).names()
        ]


def _by_name(project: Project) -> dict[str, LocalBind]:
    """One for each path, however many services bind it."""
    binds = {
        bind.source: bind for service in project.services if service.replicas for bind in service.local_binds
    }
    by_name = {bind.name: bind for bind in binds.values()}
    if len(by_name) > host_paths.MAX_PATHS:
        raise InvalidArgumentError(f"A project binds at most {host_paths.MAX_PATHS} paths that are sent.")
    for bind in binds.values():
        if by_name[bind.name] is not bind or not bind.name:
            raise InvalidArgumentError(f"{quoted(bind.name)} is not the name of one bound path.")
        if not bind.source.startswith("/"):
            raise InvalidArgumentError(f"{quoted(bind.source)} is no absolute path.")
    return by_name


def _check_sendable(bind: LocalBind, is_kept: bool) -> None:
    try:
        if bind.HasField("upload"):
            store.check_sendable(bind.upload)
    except FailedPreconditionError as error:
        # Results that were fetched into the bound folder may have made it too large.
        advice = f" To go on with the host's copy as it is, move {printable(bind.name)} aside." * is_kept
        raise FailedPreconditionError(f"{error}{advice}") from None


def _check_moves(
    goals: Mapping[str, Goal], kept: Mapping[str, Copy], staying: list[ManagedContainer]
) -> None:
    """A new copy takes its files out of the outer one, so a container that stays would lose them."""
    for name, goal in goals.items():
        for record in (container.record for container in staying if name not in kept):
            if outer := next((one for one, _ in goal.outers if (record.binds or {}).get(one) == ""), None):
                raise FailedPreconditionError(
                    f"{quoted(name)} lies within {quoted(outer)}, which {record.name} mounts. Deploy "
                    f"{record.service} too, so that both see the same files."
                )


def _redirected(
    project: Project, binds: dict[str, LocalBind], goals: dict[str, Goal], paths: dict[str, str]
) -> Project:
    by_source = {
        bind.source: Kept(paths[name], {way: paths[inner] for way, inner in goals[name].inner.items()})
        for name, bind in binds.items()
    }
    redirected = Project()
    redirected.CopyFrom(project)
    for service in redirected.services:
        if service.local_binds and service.replicas:
            bind_mounts.redirect(service, by_source)
    return redirected


def _granted(user: User | None, files: Path) -> User | None:
    if user is None:
        return None
    granted = User(mounts=[Mount(path=str(files))])
    granted.MergeFrom(user)
    return granted


def _note(bind: LocalBind, path: str, is_kept: bool, changes: bool) -> str:
    name = f"The folder {bind.name}" if bind.name in (".", "..", "~") else printable(bind.name)
    if not bind.HasField("upload"):
        return (
            f"{name} is kept in {path}."
            if is_kept
            else f"{name} does not exist, so it is made in {path} and kept."
        )
    amount = sizes.amount(bind.upload.file_count, bind.upload.size_bytes)
    if not is_kept:
        return f"{name} ({amount}) is sent to {path}."
    return f"{name} ({amount}) " + (
        f"has changed, and the changes are sent to {path}." if changes else f"is up to date in {path}."
    )


def _conflict_note(name: str, paths: list[bytes], is_file: bool) -> str:
    named = ", ".join(sizes.shown((name.encode() + b"/" + path).rstrip(b"/")) for path in paths[:_MOST_NAMED])
    more = f" and {len(paths) - _MOST_NAMED} more" if paths[_MOST_NAMED:] else ""
    return (
        f"What a container wrote stays in place of your version: {named}{more}. "
        f"To have yours, {'empty' if is_file else 'remove'} it on the host and deploy again."
    )
