"""Records a deploy's steps on disk, so that `commit_or_rollback` can finish or undo it after any end."""

import asyncio
import contextlib
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc import logs, state_files
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_shim.devices import expiry
from gpufleet_shim.runtimes.containers import ManagedContainer, Settings, deepest_first
from gpufleet_shim.runtimes.docker import compose, resources
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.host_paths import Owners
from gpufleet_shim.runtimes.runtime import Runtime
from gpufleet_shim.state import files
from gpufleet_shim.state.files import StateFile

FORMAT = 1

log = logs.logger("shim")


@dataclass
class Journal:
    """The steps of one deploy. Each is saved before the runtime is asked to take it."""

    # The ids of the containers that the project had, and of those that the deploy replaces or removes.
    before: list[str]
    outgoing: list[str]
    # The kind and name of each network and volume that it made.
    resources: list[list[str]]
    # The old containers that it stopped, and those that it started.
    stopped: list[str] = field(default_factory=list)
    started: list[str] = field(default_factory=list)
    # For each old container that it updated, the update that undoes that.
    settings: dict[str, Settings] = field(default_factory=dict)
    # The volumes that it gave to a user's account, and whose they were.
    owners: Owners = field(default_factory=dict)
    succeeded: bool = False
    # Docker Compose's services whose containers are among `before`, each with its `Record.depth`.
    compose_depths: dict[str, int] = field(default_factory=dict)
    # The kind and name of each of Compose's networks and volumes that becomes the project's.
    compose_resources: list[list[str]] = field(default_factory=list)
    # Those among `started` that held nothing, though they have a restart policy.
    suspended: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if any(len(resource) != 2 for resource in (*self.resources, *self.compose_resources)):
            raise ValueError("a resource is a kind and a name")


def pending(host: Host) -> set[str]:
    return {path.stem for path in host.folder.glob("*.json")}


def concerns(host: Host, project: str, container_ids: Set[str]) -> bool:
    """Whether the project has a journal of a deploy that began with one of these containers."""
    with contextlib.suppress(state_files.DamagedError):
        if container_ids and (journal := _file(host, project).load()):
            return not container_ids.isdisjoint(journal.before)
    return False


async def save(host: Host, project: str, journal: Journal) -> None:
    await _file(host, project).save(journal)


async def commit_or_rollback(
    host: Host, runtime: Runtime, project: str, containers: list[ManagedContainer]
) -> list[str]:
    """Returns what could not be done. If the engine is down, the journal stays for the next try."""
    file, failures = _file(host, project), list[str]()
    # If it is damaged, the containers stay as they are.
    if journal := file.load_or_set_aside():
        # An execution's program starts at most once, so that cannot be undone.
        journal.succeeded |= any(
            container.record.execution and container.id not in journal.before and container.state != "created"
            for container in containers
        )
        if journal.compose_depths:
            of_compose = await compose.containers(host, project, journal.compose_depths)
            containers = [*containers, *(one for one in of_compose if one.id in journal.before)]
        if journal.succeeded:
            for kind, name in journal.compose_resources:
                try:
                    await compose.take_over(host, kind, name)
                except FailedPreconditionError as error:
                    failures.append(f"The {kind} {name} is still Compose's. {error} Take it over again.")
            failures += await host.binds.commit(project)
            await _commit(runtime, journal, containers, failures)
        else:
            await _rollback(host, runtime, project, journal, containers, failures)
        if failures or not journal.succeeded:
            log.info("deploy settled", project=project, undone=not journal.succeeded, failures=failures)
        with contextlib.suppress(OSError):
            file.path.unlink()
    else:
        await host.binds.commit(project)
    return failures


async def _commit(
    runtime: Runtime, journal: Journal, containers: list[ManagedContainer], failures: list[str]
) -> None:
    for container in deepest_first(containers):
        if container.id in journal.outgoing:
            with _noting(failures, f"{container.name} could not be removed."):
                await runtime.remove(container.id)
    for container in containers:
        if container.id not in journal.outgoing and container.name != container.record.name:
            with _noting(failures, f"{container.name} could not be renamed."):
                await runtime.rename(container.id, container.record.name)


async def _rollback(
    host: Host,
    runtime: Runtime,
    project: str,
    journal: Journal,
    containers: list[ManagedContainer],
    failures: list[str],
) -> None:
    """If the project's hold has ended, its containers get time to save their work in named volumes."""
    is_due = host.allocator.is_due(project)
    expired = [container.id for container in containers if is_due and container.can_expire]
    await asyncio.gather(*(runtime.stop(container_id, expiry.GRACE_SECONDS) for container_id in expired))
    in_order = sorted(containers, key=lambda container: container.record.depth)
    for container in reversed(in_order):
        if container.id not in journal.before:
            await runtime.remove(container.id, volumes=True)
        elif container.id in journal.suspended:
            await runtime.suspend(container)
        # The engine goes on with a stop whose caller was killed, and would end what is started below.
        elif container.id in journal.stopped or container.id in journal.started:
            await runtime.stop(container.id)
    failures += await host.binds.undo(project)
    with _noting(failures, "The volumes did not get their old owners back."):
        await host.paths.give(journal.owners)
    for container in in_order:
        if container.id in journal.settings:
            with _noting(failures, f"{container.name} did not get its old settings back."):
                await runtime.update(container.id, journal.settings[container.id])
        may_run = container.id not in expired and not container.strays(host.allocator.accelerators)
        if container.id in journal.stopped and may_run:
            with _noting(failures, f"{container.name} could not be started again."):
                await runtime.start(container.id)
    for kind, name in journal.resources:
        if not (is_due and kind == resources.VOLUME):
            await resources.undo(host, kind, name)


@contextlib.contextmanager
def _noting(failures: list[str], what: str) -> Iterator[None]:
    try:
        yield
    except EngineRefusalError as error:
        failures.append(f"{what} {error}")


def _file(host: Host, project: str) -> StateFile[Journal]:
    return files.json_file(host.folder / f"{project}.json", Journal, FORMAT)
