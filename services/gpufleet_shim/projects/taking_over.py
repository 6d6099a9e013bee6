"""Works out what a deploy takes over from Docker Compose, and tells those who have not asked for that."""

from gpufleet_rpc.errors import AlreadyExistsError, PermissionDeniedError
from gpufleet_shim.projects.plan import Part, Takeover
from gpufleet_shim.runtimes.containers import Survey
from gpufleet_shim.runtimes.docker import compose, engine_config, resources
from gpufleet_shim.runtimes.docker.host import Host


async def observe(host: Host, part: Part, survey: Survey) -> Takeover:
    project = part.project
    if not part.take_over:
        _check_names(part, survey)
        return Takeover()
    if part.user:
        raise PermissionDeniedError("Only an admin may take over a project from Docker Compose.")
    found = await compose.containers(host, project.name, engine_config.depths(project))
    containers = [one for one in found if one.record.service not in project.disabled_services]
    present = host.allocator.accelerators
    return Takeover(
        containers,
        await resources.of_compose(host, project),
        {gpu.id for one in containers if one.is_running for gpu in one.record.accelerators(present)},
    )


def notes(part: Part, takeover: Takeover, survey: Survey) -> list[str]:
    name, replaced = part.project.name, {container.name for container in takeover.containers}
    staying = [
        one for one, project in survey.compose_containers.items() if project == name and one not in replaced
    ]
    told = []
    if volumes := [volume for kind, volume in takeover.resources if kind == resources.VOLUME]:
        told.append(
            f"{name} takes over Docker Compose's volumes with their data: {', '.join(volumes)}. "
            "From then on `gpufleet down --volumes` deletes them."
        )
    if staying:
        told.append(
            f"Docker Compose has containers of a project {name} here, which stay: {', '.join(staying)}. "
            "An admin can replace those of enabled services with `gpufleet deploy --take-over`."
        )
    return told


def _check_names(part: Part, survey: Survey) -> None:
    """This comes first, as the GPUs and ports that those containers use would give a poorer refusal."""
    project = part.project
    for service in project.services:
        for replica in service.replicas:
            name = engine_config.container_name(project, service, replica)
            if survey.compose_containers.get(name) == project.name:
                raise AlreadyExistsError(f"This host has a container {name}. {compose.advice(project.name)}")
