"""Gets a project's images onto the host, each pulled or built by Compose's rules."""

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.project_pb2 import Progress, Project, Service
from gpufleet_rpc.errors import NotFoundError
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.runtimes.docker import own_images, pulling
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.own_images import OwnImages
from gpufleet_shim.runtimes.docker.pulling import Image

# By service. None is an image that is yet to be pulled or built.
Found = dict[str, Image | None]


async def local_image(host: Host, service: Service, user_name: str) -> Image | None:
    """None if it is to be pulled or built. An admin has no name."""
    own_images.check_name(service.image)
    if service.pull_policy == pb.PULL_POLICY_ALWAYS:
        return None
    image = await OwnImages(host, user_name).find(service.image, service.platform)
    if not image and service.pull_policy == pb.PULL_POLICY_NEVER:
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
        self._host = host

    async def local(self, project: Project, user_name: str) -> Found:
        services = [service for service in project.services if service.replicas]
        return {service.name: await local_image(self._host, service, user_name) for service in services}

    async def preview(
        self, project: Project, user_name: str, found: Found, progress: ProgressStream[Progress]
    ) -> None:
        for image in {service.image for service in project.services if found.get(service.name, 0) is None}:
            progress.send(Progress(note=f"The image {image} will be pulled."))

    async def get(
        self, project: Project, user_name: str, found: Found, progress: ProgressStream[Progress]
    ) -> Found:
        images, pulled = dict(found), dict[tuple[str, str], Image]()
        for service in project.services:
            source = service.image, service.platform
            if service.replicas and images[service.name] is None and source not in pulled:
                pulled[source] = await pulling.pull(self._host.engine, project, service, progress)
        for service in project.services:
            if service.replicas and (image := pulled.get((service.image, service.platform))):
                images[service.name] = image
        return images
