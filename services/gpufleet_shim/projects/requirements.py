"""What images require of a GPU and its driver. NVIDIA's toolkit checks that only in its hook."""

from collections.abc import Iterable, Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.project_pb2 import Progress, Project, Service
from gpufleet.shim.v1.workload_service_pb2 import GetImageRequirementsRequest, GetImageRequirementsResponse
from gpufleet_docker import images
from gpufleet_docker.engine import Engine, Json
from gpufleet_drivers import requirements, vendors
from gpufleet_drivers.cuda import Fit
from gpufleet_drivers.platforms import NVIDIA, platform_of
from gpufleet_offers.choosing import spec_of
from gpufleet_rpc.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, quoted
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.runtimes.docker import engine_config, pulling, reach


def needs_cuda(name: str, image: Json | None, body: Json) -> bool:
    has_runtime = str(body["HostConfig"].get("Runtime")).startswith(NVIDIA)
    return has_runtime or vendors.needs_cuda(name, _variables(image or {}) | reach.variables(body))


def check_vendor(service: Service, image: Json | None, gpus: Sequence[Accelerator]) -> None:
    body = engine_config.config_of(service)
    if not gpus or any(each.vendor == NVIDIA for each in gpus) or not needs_cuda(service.image, image, body):
        return
    is_open = any(vendors.is_open(each.request, spec_of(each.request).vendor) for each in service.gpus)
    if is_open or not requirements.is_disabled(reach.variables(body)):
        raise ResourceExhaustedError(
            f"{service.name} needs CUDA, as {service.image} or its own environment says, and would "
            f"get a GPU that is not NVIDIA's. To try that anyway, ask for `{gpus[0].vendor}` GPUs, and set "
            f"{requirements.DISABLE}=1."
        )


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


async def of_image(engine: Engine, request: GetImageRequirementsRequest) -> GetImageRequirementsResponse:
    if not images.is_valid(request.image):
        raise InvalidArgumentError(f"{quoted(request.image)} is no image name. Write one like ubuntu:24.04.")
    service = Service(image=request.image)
    image = await pulling.local_image(engine, service)
    if image is None and not request.pull:
        raise NotFoundError(f"This host lacks the image {request.image}.")
    if image is None:
        unheard = ProgressStream[Progress]()
        unheard.hang_up()
        image = await pulling.pull(engine, Project(credentials=request.credentials), service, unheard)
    return GetImageRequirementsResponse(
        requirements=requirements.of_environment(_variables(image)),
        needs_cuda=vendors.needs_cuda(request.image, _variables(image)),
    )


def _variables(image: Json) -> dict[str, str]:
    return reach.variables(image.get("Config") or {})
