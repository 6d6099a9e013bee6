"""Checks what images require of a GPU and its driver. NVIDIA's toolkit does that only in its hook."""

from collections.abc import Iterable, Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.project_pb2 import Progress, Project, Service
from gpufleet.shim.v1.workload_service_pb2 import GetImageRequirementsRequest, GetImageRequirementsResponse
from gpufleet_docker import images
from gpufleet_drivers import requirements, vendors
from gpufleet_drivers.cuda import Fit
from gpufleet_drivers.platforms import NVIDIA, platform_of
from gpufleet_offers.choosing import spec_of
from gpufleet_rpc.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, quoted
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.runtimes.docker import project_images, pulling
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.pulling import Image
from gpufleet_shim.runtimes.docker.spec import Spec


def needs_cuda(image: Image | None, spec: Spec) -> bool:
    variables = (image.variables if image else {}) | spec.variables
    return spec.names_nvidia_runtime or vendors.needs_cuda(spec.service.image, variables)


def check_vendor(service: Service, image: Image | None, gpus: Sequence[Accelerator]) -> None:
    spec = Spec(service)
    if not gpus or any(gpu.vendor == NVIDIA for gpu in gpus) or not needs_cuda(image, spec):
        return
    is_open = any(vendors.is_open(claim.request, spec_of(claim.request).vendor) for claim in service.gpus)
    if is_open or not requirements.is_disabled(spec.variables):
        raise ResourceExhaustedError(
            f"{service.name} needs CUDA, as {service.image} or its own environment says, and would "
            f"get a GPU that is not NVIDIA's. To try that anyway, ask for `{gpus[0].vendor}` GPUs, and set "
            f"{requirements.DISABLE}=1."
        )


def check(image: Image, spec: Spec, gpus: Iterable[Accelerator], info: InstanceInfo) -> None:
    """What is unknown passes."""
    expressions = requirements.of_environment(image.variables | spec.variables)
    for platform in {platform_of(gpu, info) for gpu in gpus if expressions and gpu.vendor == NVIDIA}:
        verdict = requirements.check(platform, expressions)
        if verdict.fit is Fit.CANNOT:
            advice = f" It needs driver {verdict.least_driver} or newer." if verdict.least_driver else ""
            # This code tells the inventory that nothing has run, and that another host may do.
            raise ResourceExhaustedError(
                f"The image {spec.service.image} cannot run here: {verdict.reason}.{advice} "
                "To try it anyway, set NVIDIA_DISABLE_REQUIRE=1."
            )


async def of_image(host: Host, request: GetImageRequirementsRequest) -> GetImageRequirementsResponse:
    if not images.is_valid(request.image):
        raise InvalidArgumentError(f"{quoted(request.image)} is no image name. Write one like ubuntu:24.04.")
    service = Service(image=request.image)
    image = await project_images.local_image(host, service, "")
    if image is None and not request.pull:
        raise NotFoundError(f"This host lacks the image {request.image}.")
    if image is None:
        unheard = ProgressStream[Progress]()
        unheard.hang_up()
        image = await pulling.pull(host.engine, Project(credentials=request.credentials), service, unheard)
    return GetImageRequirementsResponse(
        requirements=requirements.of_environment(image.variables),
        needs_cuda=vendors.needs_cuda(request.image, image.variables),
    )
