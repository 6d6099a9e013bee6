"""Builds images on this host, a few at a time, each in a folder that is removed afterwards."""

import asyncio
import contextlib
import copy
import shutil
import tempfile
import weakref
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from gpufleet.common.v1.build_pb2 import Build
from gpufleet.common.v1.project_pb2 import Progress, Project, Service
from gpufleet_rpc.errors import FailedPreconditionError, PermissionDeniedError, ResourceExhaustedError, quoted
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.runtimes.docker import (
    building_commands,
    building_dockerfile,
    building_program,
    building_rules,
    engine_kind,
    own_images,
    pulling,
)
from gpufleet_shim.runtimes.docker.building_commands import Order
from gpufleet_shim.runtimes.docker.building_output import Output
from gpufleet_shim.runtimes.docker.building_program import Program, Workspace
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.own_images import OwnImages
from gpufleet_shim.runtimes.docker.pulling import Image

MOST_AT_ONCE = 4
MOST_AT_ONCE_FOR_A_USER = 2
LONGEST_SECONDS = 4 * 3600
# Docker 23. Before it BuildKit ignores a step's host name, `shm_size` and `ulimits`.
_NEWER_BUILDKIT = (1, 42)


class Builder:
    """Runs the builds of one shim."""

    def __init__(self, host: Host) -> None:
        self._host, self._folder = host, host.folder.absolute() / "builds"
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._users_slots = weakref.WeakValueDictionary[str, asyncio.Semaphore]()
        self._tidying, self._is_tidy = asyncio.Lock(), False

    async def check(self, service: Service, user_name: str) -> Program:
        """Raises what can be told without building, and returns the program that would build it."""
        building_rules.check(service, user_name)
        engine = self._host.engine
        if engine_kind.podman_version(await engine.info()):
            raise ResourceExhaustedError(
                f"This host cannot build {service.name}, as it runs Podman, which lacks BuildKit's API. "
                "Build the image there with `podman build`, or push it to a registry."
            )
        async with self._scratch(service) as folder:
            program = await building_program.find(folder, engine.url)
        lacks = list(building_commands.lacks(program, service.build))
        if user_name and not program.takes_extra_hosts and await engine.version() < _NEWER_BUILDKIT:
            lacks.append("keeping a user's cache apart needs Docker Engine 23 or buildx 0.25")
        if lacks:
            raise ResourceExhaustedError(f"This host cannot build {service.name}: {lacks[0]} or newer.")
        return program

    async def ignored(self, service: Service, user_name: str) -> list[str]:
        """The settings that have no effect here."""
        build, is_old = service.build, await self._host.engine.version() < _NEWER_BUILDKIT
        has_no_effect = {
            "cache_from": len(building_rules.usable_caches(build, user_name)) < len(build.cache_from),
            "cache_to": set(build.cache_to) - {"type=inline"},
            "shm_size": is_old and build.shm_size_bytes,
            "ulimits": is_old and build.ulimits,
        }
        return [name for name, is_so in has_no_effect.items() if is_so]

    async def build(
        self,
        project: Project,
        service: Service,
        own: OwnImages,
        tag: str,
        bases: Mapping[str, str],
        progress: ProgressStream[Progress],
    ) -> Image:
        """Gives the image no name but `tag`. `bases` has the engine's name for some that the build uses."""
        program = await self.check(service, own.user_name)
        build = _as_built(service.build, program, own, bases)
        folders = [one for one in building_rules.contexts_of(build) if one.upload.id and not one.url]
        await self._host.uploads.wait_for(own.user_name, [one.upload for one in folders], progress)
        public_names = {tag: service.image} | {name: written for written, name in bases.items()}
        output = Output(service.name, build.secrets.values(), public_names)
        async with self._slot(service, own.user_name, progress), self._scratch(service) as folder:
            for number, context in enumerate(folders):
                context.path = str(path := folder / f"context-{number}")
                await self._host.uploads.lay_out(own.user_name, context.upload, path, links_may_leave=True)
            order = Order(build, tag, service.platform, may_download=not own.user_name)
            with Workspace(folder, program.path, self._host.engine.url, project.credentials) as workspace:
                status = await _run(program, workspace, order, service, output, progress)
        image = None if status else await pulling.find(self._host.engine, tag)
        if not image:
            raise FailedPreconditionError(
                f"The build of {service.name} failed: {output.failure(service.build.args.values())}"
            )
        _check_labels(service, image, own)
        return image

    @contextlib.asynccontextmanager
    async def _slot(
        self, service: Service, user_name: str, progress: ProgressStream[Progress]
    ) -> AsyncIterator[None]:
        most = MOST_AT_ONCE_FOR_A_USER if user_name else MOST_AT_ONCE
        users_slots = self._users_slots.setdefault(user_name, asyncio.Semaphore(most))
        if users_slots.locked() or self._slots.locked():
            progress.send(Progress(note=f"The build of {service.name} waits for other builds to end."))
        async with users_slots, self._slots:
            yield

    @contextlib.asynccontextmanager
    async def _scratch(self, service: Service) -> AsyncIterator[Path]:
        async with self._tidying:
            if not self._is_tidy:
                # A shim that was killed has left these.
                await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
                self._is_tidy = True
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True)
            try:
                yield Path(folder.name)
            finally:
                await asyncio.to_thread(folder.cleanup)
        except OSError as error:
            raise FailedPreconditionError(
                f"Cannot build {service.name} in {self._folder}: {error.strerror or error}."
            ) from None


async def _run(
    program: Program,
    workspace: Workspace,
    order: Order,
    service: Service,
    output: Output,
    progress: ProgressStream[Progress],
) -> int:
    try:
        async with (
            asyncio.timeout(LONGEST_SECONDS),
            building_commands.arguments(program, workspace, order) as arguments,
            workspace.run(*arguments) as process,
        ):
            assert process.stdout
            await output.relay(process.stdout, progress)
            return await process.wait()
    except TimeoutError:
        raise FailedPreconditionError(
            f"The build of {service.name} was ended after {LONGEST_SECONDS / 3600:g} hours. The steps that "
            "it finished are in the cache, so another try goes on from there."
        ) from None


def _as_built(asked: Build, program: Program, own: OwnImages, bases: Mapping[str, str]) -> Build:
    build = copy.deepcopy(asked)
    for name, context in asked.additional_contexts.items():
        if name in bases:
            build.additional_contexts[name].url = building_rules.IMAGE_URL + bases[name]
        elif not context.url:
            continue
        build.additional_contexts[name].ClearField("upload")
    dockerfile = building_rules.dockerfile_of(asked)
    # Without buildx nothing but the Dockerfile can say which image a name stands for.
    build.dockerfile_inline = building_dockerfile.with_bases(dockerfile, asked.args, bases)
    build.labels[own_images.LABEL] = own.mark
    build.cache_from[:] = building_rules.usable_caches(asked, own.user_name)
    if "type=inline" in asked.cache_to:
        build.args["BUILDKIT_INLINE_CACHE"] = "1"
    if own.user_name:
        build.dockerfile_inline = building_rules.with_current_frontend(build.dockerfile_inline)
        build.args["BUILDKIT_CACHE_MOUNT_NS"] = own.secret("cache mounts")
        # A step's key in the cache leaves out its secrets, its proxy and what its cache mounts hold. It has
        # these names, so that no step of a user's is ever taken for someone else's.
        build.args["BUILDKIT_SANDBOX_HOSTNAME"] = name = f"build-{own.secret('steps')}"
        if program.takes_extra_hosts:
            build.extra_hosts.append(f"{name}:127.0.0.1")
    return build


def _check_labels(service: Service, image: Image, own: OwnImages) -> None:
    """A container inherits its image's labels."""
    written = image.config.get("Labels") or {}
    forged = [name for name in building_rules.reserved(written) if name != own_images.LABEL]
    if written.get(own_images.LABEL) != own.mark:
        forged.append(own_images.LABEL)
    if forged and own.user_name:
        raise PermissionDeniedError(
            f"The image of {service.name} has the label {quoted(forged[0])}, which is gpufleet's to set."
        )
