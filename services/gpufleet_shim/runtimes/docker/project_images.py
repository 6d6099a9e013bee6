"""Gets a project's images onto the host, each pulled or built by Compose's rules."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.project_pb2 import Progress, Project, Service
from gpufleet_docker import images
from gpufleet_docker.errors import EngineDownError, EngineRefusalError
from gpufleet_files.sizes import size
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, quoted
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.runtimes.docker import building_dockerfile, building_rules, own_images, pulling
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.own_images import OwnImages
from gpufleet_shim.runtimes.docker.pulling import Image
from gpufleet_shim.uploads.store import wanted

if TYPE_CHECKING:
    from gpufleet_shim.runtimes.docker.building import Builder

# By service. None is an image that is yet to be pulled or built.
Found = dict[str, Image | None]
_DEEPEST = 32


async def local_image(host: Host, service: Service, user_name: str) -> Image | None:
    """None if it is to be pulled or built. An admin has no name."""
    own_images.check_name(service.image)
    own, policy = OwnImages(host, user_name), service.pull_policy
    if is_built(service):
        # What an admin once built for a project of this name is not what a user means.
        return None if policy == pb.PULL_POLICY_BUILD else await own.built(service.image, service.platform)
    if policy == pb.PULL_POLICY_ALWAYS:
        return None
    image = await own.find(service.image, service.platform)
    if not image and policy == pb.PULL_POLICY_NEVER:
        raise NotFoundError(
            f"This host lacks the image {service.image}, and the pull policy is `never`. "
            "Load it there, or allow the pull."
        )
    return image


def is_built(service: Service) -> bool:
    """Whether an image that is yet to be got is built, with no try at a pull."""
    return service.HasField("build") and service.pull_policy in (pb.PULL_POLICY_BUILD, pb.PULL_POLICY_NEVER)


class ProjectImages:
    """Finds, pulls and builds the images of the services that have replicas on this host."""

    def __init__(self, host: Host) -> None:
        self.host = host
        # The deploys that are getting images, by user.
        self._getting = Counter[str]()

    @functools.cached_property
    def builder(self) -> "Builder":
        from gpufleet_shim.runtimes.docker.building import Builder

        return Builder(self.host)

    async def local(self, project: Project, user_name: str) -> Found:
        sources = _Sources(project)
        return {
            service.name: await local_image(self.host, sources.of(service), user_name)
            for service in project.services
            if service.replicas
        }

    async def preview(
        self, project: Project, user_name: str, found: Found, progress: ProgressStream[Progress]
    ) -> None:
        for service in await self._wanted(project, user_name, found):
            if not service.HasField("build"):
                progress.send(Progress(note=f"The image {service.image} will be pulled."))
                continue
            uploads = [one.upload for one in building_rules.contexts_of(service.build) if one.upload.id]
            how = "built" if is_built(service) else "pulled, or if that fails built"
            files = f" from {size(sum(upload.size_bytes for upload in uploads))} of files" if uploads else ""
            progress.send(Progress(note=f"The image {service.image} will be {how}{files}."))
            for upload in uploads if is_built(service) else ():
                if not await self.host.uploads.has(user_name, upload):
                    progress.send(wanted(upload))

    async def get(
        self, project: Project, user_name: str, found: Found, progress: ProgressStream[Progress]
    ) -> Found:
        """No built image gets its name before all are there."""
        getting = _Getting(self, project, OwnImages(self.host, user_name), progress)
        self._getting[user_name] += 1
        try:
            for service in await self._wanted(project, user_name, found):
                await getting.get(service)
            await getting.name_images()
        finally:
            self._getting -= Counter([user_name])
            await getting.clean_up(is_alone=user_name not in self._getting)
        services = (service for service in project.services if service.replicas)
        return {one.name: getting.image_of(one) or found[one.name] for one in services}

    async def _wanted(self, project: Project, user_name: str, found: Found) -> list[Service]:
        """The services whose images are to be got, with those that they are sure to build on first."""
        sources, ordered = _Sources(project), dict[tuple[str, str], Service]()

        async def add(service: Service, above: tuple[str, ...]) -> None:
            if _key(service) in ordered:
                return
            if is_built(service):
                await self.builder.check(service, user_name)
                for base in sources.bases(service, above).values():
                    if not await local_image(self.host, base, user_name):
                        await add(base, (*above, service.name))
            ordered[_key(service)] = service

        for service in project.services:
            if service.replicas and found[service.name] is None:
                await add(sources.of(service), ())
        return list(ordered.values())


class _Sources:
    """Tells which service's settings bring an image, as several may name one."""

    def __init__(self, project: Project) -> None:
        self._by_name = {service.name: service for service in project.services}
        self._builders: dict[tuple[str, str], Service] = {}
        for service in sorted(project.services, key=lambda one: not one.replicas):
            if service.HasField("build"):
                for platform in (service.platform, ""):
                    self._builders.setdefault((images.in_full(service.image), platform), service)

    def of(self, service: Service) -> Service:
        return self._builders.get(_key(service), service)

    def bases(self, service: Service, above: tuple[str, ...]) -> dict[str, Service]:
        """The services that it builds on, by the name that its Dockerfile has for each."""
        if service.name in above or len(above) > _DEEPEST:
            raise InvalidArgumentError(
                f"Services build on each other in a ring, or more than {_DEEPEST} deep: {', '.join(above)}."
            )
        found = {}
        for name, image in _images_used(service):
            if (base := self._builders.get((images.in_full(image), ""))) and base.name != service.name:
                found[name] = base
        for name, context in service.build.additional_contexts.items():
            if context.service and context.service not in self._by_name:
                raise InvalidArgumentError(
                    f"{service.name} builds on {quoted(context.service)}, which is no service."
                )
            if context.service:
                found[name] = self.of(self._by_name[context.service])
        return found


class _Getting:
    """Gets the images of one deploy."""

    def __init__(
        self, owner: ProjectImages, project: Project, own: OwnImages, progress: ProgressStream[Progress]
    ) -> None:
        self._owner, self._host, self._project, self._own = owner, owner.host, project, own
        self._progress, self._sources = progress, _Sources(project)
        self._images: dict[tuple[str, str], Image] = {}
        self._pulled: list[Service] = []
        # By the name that each is built under.
        self._built: dict[str, Service] = {}

    def image_of(self, service: Service) -> Image | None:
        return self._images.get(_key(self._sources.of(service)))

    async def get(self, service: Service, above: tuple[str, ...] = ()) -> Image:
        if not (image := self.image_of(service)):
            image = (None if is_built(service) else await self._pull(service)) or await self._build(
                service, above
            )
            self._images[_key(service)] = image
        return image

    async def name_images(self) -> None:
        for service in self._pulled:
            await self._own.give_way(service.image)
        for service in self._built.values():
            self._images[_key(service)] = await self._own.name(
                self._images[_key(service)], service.image, *service.build.tags
            )

    async def clean_up(self, *, is_alone: bool) -> None:
        with contextlib.suppress(EngineDownError, EngineRefusalError):
            for name in self._built:
                await self._own.remove(name)
            if self._built and is_alone:
                await self._own.remove_old()

    async def _pull(self, service: Service) -> Image | None:
        try:
            image = await pulling.pull(self._host.engine, self._project, service, self._progress)
        except FailedPreconditionError as error:
            if isinstance(error, EngineDownError) or not service.HasField("build"):
                raise
            self._progress.send(Progress(note=f"{service.image} cannot be pulled, so it is built."))
            return None
        self._pulled.append(service)
        return image

    async def _build(self, asked: Service, above: tuple[str, ...]) -> Image:
        builder, own, progress, service = self._owner.builder, self._own, self._progress, Service()
        service.CopyFrom(asked)
        building_rules.check(service, own.user_name)
        bases = await self._bases(service, above)
        if service.build.pull and (
            private := [name for name in bases.values() if own_images.is_private(name)]
        ):
            # The engine would try to pull those too.
            service.build.pull = False
            for name, image in _images_used(service):
                if bases.get(name) not in private:
                    base = Service(image=image, platform=service.platform)
                    await pulling.pull(self._host.engine, self._project, base, progress)
        if ignored := await builder.ignored(service, own.user_name):
            progress.send(Progress(note=f"The build of {service.name} ignores {' and '.join(ignored)}."))
        tag = own.interim_tag(self._project.name, service.name)
        self._built[tag] = service
        progress.end_with_caller()
        try:
            return await builder.build(self._project, service, own, tag, bases, progress)
        finally:
            progress.outlive_caller()

    async def _bases(self, service: Service, above: tuple[str, ...]) -> dict[str, str]:
        """The engine's name for each image that the Dockerfile knows by another."""
        bases, own = {}, self._own
        for name, image in _images_used(service):
            built = await own.built(image) if own.user_name else None
            if built or name != image:
                bases[name] = built.name if built else image
        for name, base in self._sources.bases(service, above).items():
            there = self.image_of(base) or await local_image(self._host, base, own.user_name)
            bases[name] = (there or await self.get(base, (*above, service.name))).name
        return bases


def _key(service: Service) -> tuple[str, str]:
    return images.in_full(service.image), service.platform


def _images_used(service: Service) -> Iterator[tuple[str, str]]:
    """The images that a build names, each after the name that its Dockerfile has for it."""
    build = service.build
    for name in building_dockerfile.bases(building_rules.dockerfile_of(build), build.args):
        if name not in build.additional_contexts:
            yield name, name
    for name, context in build.additional_contexts.items():
        if context.url.startswith(building_rules.IMAGE_URL):
            yield name, context.url.removeprefix(building_rules.IMAGE_URL)
