"""The part of a project that one host is sent."""

from collections.abc import Sequence

from gpufleet.common.v1.project_pb2 import Project
from gpufleet_docker.images import registry_of
from gpufleet_inventory.scheduling.groups import Replica


def project_for(project: Project, replicas: Sequence[Replica]) -> Project:
    """It has no network, volume or secret that only other hosts need."""
    part = Project(name=project.name, disabled_services=project.disabled_services)
    awaited = {name for replica in replicas for name in replica.ties.services}
    awaited |= _bases(project, awaited)
    for service in project.services:
        numbers = sorted(replica.number for replica in replicas if replica.service.name == service.name)
        if numbers or service.name in awaited:
            part.services.append(service)
            part.services[-1].replicas[:] = numbers
    networks = {name for replica in replicas for name in replica.ties.networks}
    volumes = {name for replica in replicas for name in replica.ties.named_volumes}
    registries = {registry_of(replica.service.image) for replica in replicas}
    part.networks.extend(network for network in project.networks if network.name in networks)
    part.volumes.extend(volume for volume in project.volumes if volume.name in volumes)
    # A Dockerfile may build on an image of any registry.
    builds = any(service.HasField("build") for service in part.services)
    part.credentials.extend(
        credential for credential in project.credentials if builds or credential.registry in registries
    )
    return part


def _bases(project: Project, names: set[str]) -> set[str]:
    """The services whose images these build on, however indirectly. They may have no replicas."""
    builds, found = {service.name: service.build for service in project.services}, set[str]()
    while names := {
        context.service
        for name in names & builds.keys()
        for context in builds[name].additional_contexts.values()
        if context.service and context.service not in found
    }:
        found |= names
    return found
