"""Formats containers and deploy plans as tables and lines."""

from collections.abc import Iterable, Iterator

from gpufleet.common.v1 import project_pb2
from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import Step
from gpufleet.inventory.v1.project_service_pb2 import Plan
from gpufleet_cli.text import layout, words
from gpufleet_rpc.errors import printable

_DONE = {
    project_pb2.ACTION_CREATE: "Created",
    project_pb2.ACTION_RECREATE: "Recreated",
    project_pb2.ACTION_UPDATE: "Updated",
    project_pb2.ACTION_START: "Started",
    project_pb2.ACTION_REMOVE: "Removed",
}


def table(containers: Iterable[Container]) -> Iterator[str]:
    rows = (
        [c.name, c.project, c.instance, _gpus(c), _state(c), c.image, c.owner or words.NONE]
        for c in containers
    )
    return layout.table(["NAME", "PROJECT", "HOST", "GPUS", "STATE", "IMAGE", "OWNER"], rows)


def plan(name: str, shown: Plan) -> Iterator[str]:
    yield f"Plan for the project {name}:"
    rows = [
        [words.enum_word(step, "action"), container.name, container.instance, _gpus(container), step.reason]
        for step in shown.steps
        for container in [step.container]
    ]
    if rows:
        yield from layout.table(["ACTION", "CONTAINER", "HOST", "GPUS", "WHY"], rows)
    yield from map(printable, shown.notes)


def done(step: Step) -> str:
    """Empty for a step that changed nothing."""
    verb = _DONE.get(step.action)
    return f"{verb} {step.container.name} on {step.container.instance}." if verb else ""


def _gpus(container: Container) -> str:
    return str(len(container.accelerator_ids) or words.NONE)


def _state(container: Container) -> str:
    if container.state == "exited" and container.HasField("exit_code"):
        return f"exited ({container.exit_code})"
    return container.health if container.health and container.state == "running" else container.state
