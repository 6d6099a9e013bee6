"""The part of a project that one host is sent."""

from collections.abc import Sequence

from gpufleet.common.v1.project_pb2 import Project
from gpufleet_docker.images import registry_of
from gpufleet_inventory.scheduling.groups import Replica


def project_for(project: Project, replicas: Sequence[Replica]) -> Project:
    """It has no network, volume or secret that only other hosts need."""
    part = Project(name=project.name, disabled_services=project.disabled_services)
    awaited = {name for replica in replicas for name in replica.ties.services}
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
    part.credentials.extend(
        credential for credential in project.credentials if credential.registry in registries
    )
    return part
