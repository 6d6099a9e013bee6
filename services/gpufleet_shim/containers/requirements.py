"""What images require of NVIDIA's driver. The toolkit checks that only in its hook, and not under CDI."""

from collections.abc import Iterable

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet.shim.v1.workload_service_pb2 import GetImageRequirementsRequest
from gpufleet_docker import images
from gpufleet_docker.engine import Engine, Json
from gpufleet_drivers import requirements
from gpufleet_drivers.cuda import Fit
from gpufleet_drivers.platforms import NVIDIA, platform_of
from gpufleet_rpc.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, quoted
from gpufleet_shim.containers import pulling, reach
from gpufleet_shim.containers.jobs import News


def check(name: str, image: Json, body: Json, gpus: Iterable[Accelerator], info: InstanceInfo) -> None:
    """What is unknown passes."""
    expressions = requirements.of_environment(_variables(image) | reach.variables(body))
    for platform in {platform_of(each, info) for each in gpus if expressions and each.vendor == NVIDIA}:
        verdict = requirements.check(platform, expressions)
        if verdict.fit is Fit.CANNOT:
            advice = f" It needs driver {verdict.least_driver} or newer." if verdict.least_driver else ""
            # This code tells the inventory that nothing has run, and that another host may do.
            raise ResourceExhaustedError(
                f"The image {name} cannot run here: {verdict.reason}.{advice} "
                "To try it anyway, set NVIDIA_DISABLE_REQUIRE=1."
            )


async def of_image(engine: Engine, request: GetImageRequirementsRequest) -> list[str]:
    if not images.is_valid(request.image):
        raise InvalidArgumentError(f"{quoted(request.image)} is no image name. Write one like ubuntu:24.04.")
    service = Service(image=request.image)
    image = await pulling.local_image(engine, service)
    if image is None and not request.pull:
        raise NotFoundError(f"This host lacks the image {request.image}.")
    if image is None:
        unheard = News()
        unheard.hang_up()
        image = await pulling.pull(engine, Project(credentials=request.credentials), service, unheard)
    return requirements.of_environment(_variables(image))


def _variables(image: Json) -> dict[str, str]:
    return reach.variables(image.get("Config") or {})
