"""What is wrong with a request, whatever the state of the fleet."""

import re

from google.protobuf.json_format import MessageToDict

from gpufleet.common.v1.project_pb2 import Project
from gpufleet_docker import user_settings
from gpufleet_inventory.auth.principals import Principal
from gpufleet_offers.spec import parse_gpu
from gpufleet_rpc.errors import InvalidArgumentError, quoted

MAX_CONTAINERS = 2000
MAX_NAME_LENGTH = 128
MAX_OWNER_LENGTH = 128


def check_name(project: str) -> None:
    if len(project) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", project):
        raise InvalidArgumentError(
            f"{quoted(project)} is not a valid name. Use up to {MAX_NAME_LENGTH} lower-case letters, digits, "
            "dashes and underscores, and start with a letter or digit."
        )


def check_owner(owner: str) -> None:
    if len(owner) > MAX_OWNER_LENGTH or not owner.isprintable():
        raise InvalidArgumentError(f"An owner is one line of up to {MAX_OWNER_LENGTH} characters.")


def check_project(project: Project, label: str, principal: Principal) -> None:
    check_name(project.name)
    check_owner(principal.owner(label))
    if not project.services:
        raise InvalidArgumentError(
            f"{project.name} has no service to run. Choose a profile, or remove it with `gpufleet down`."
        )
    if sum(len(service.replicas) or 1 for service in project.services) > MAX_CONTAINERS:
        raise InvalidArgumentError(f"A project has at most {MAX_CONTAINERS} containers.")
    if len({service.name for service in project.services}) < len(project.services):
        raise InvalidArgumentError("Two services have the same name.")
    for service in project.services:
        if len(service.name) > MAX_NAME_LENGTH or not re.fullmatch(r"[A-Za-z0-9._-]+", service.name):
            raise InvalidArgumentError(f"{quoted(service.name)} is not a valid service name.")
        if not service.image:
            raise InvalidArgumentError(f"{service.name} names no image.")
        if 0 in service.replicas or len(set(service.replicas)) < len(service.replicas):
            raise InvalidArgumentError(f"The replicas of {service.name} need numbers of their own, from 1.")
        try:
            MessageToDict(service.engine_config)
        except ValueError:
            raise InvalidArgumentError(f"A number in the settings of {service.name} is not finite.") from None
        for spec in filter(None, (claim.request.spec for claim in service.gpus)):
            parse_gpu(spec)
    if principal.user:
        user_settings.check(project, principal.user)
