"""The part of a project that one host is sent."""

from collections.abc import Sequence

from gpufleet.common.v1.project_pb2 import Project
from gpufleet_docker.images import registry_of
from gpufleet_inventory.projects.grouping import Replica


def share_of(project: Project, replicas: Sequence[Replica]) -> Project:
    """It has no network, volume or secret that only other hosts need."""
    share = Project(name=project.name, disabled_services=project.disabled_services)
    awaited = {name for replica in replicas for name in replica.ties.services}
    for service in project.services:
        numbers = sorted(replica.number for replica in replicas if replica.service.name == service.name)
        if numbers or service.name in awaited:
            share.services.append(service)
            share.services[-1].replicas[:] = numbers
    networks = {name for replica in replicas for name in replica.ties.networks}
    volumes = {name for replica in replicas for name in replica.ties.named_volumes}
    registries = {registry_of(replica.service.image) for replica in replicas}
    share.networks.extend(each for each in project.networks if each.name in networks)
    share.volumes.extend(each for each in project.volumes if each.name in volumes)
    share.credentials.extend(each for each in project.credentials if each.registry in registries)
    return share
