"""Builds a container's environment and labels from its own keys and the files that they name."""

from gpufleet_compose import env_files
from gpufleet_compose.context import Context
from gpufleet_compose.interpolation import checked
from gpufleet_compose.resources import labels
from gpufleet_compose.values import Fields, choice, entries, fields, flag, items, part, required, text
from gpufleet_documents import Node

_FORMAT = choice({"raw": env_files.read_raw})


def environment(service: Fields, context: Context) -> dict[str, str | None]:
    """A variable without a value takes the image's away."""
    own = resolved(service.get("environment"), context)
    from_files: dict[str, str] = {}
    for item in items(service.get("env_file")):
        given = (
            fields(item, ("path", "required", "format")) if isinstance(item.value, dict) else {"path": item}
        )
        path = required(given, "path", item)
        if "required" in given and not flag(given["required"]) and context.lacks(path):
            continue
        read = _FORMAT(given["format"]) if "format" in given else env_files.read
        known = {name: value for name, value in own.items() if value is not None}
        variables = {**from_files, **known, **context.scope(path).variables}
        from_files |= read(context.existing_file(path), variables, context)
    return {**from_files, **own}


def all_labels(service: Fields, context: Context) -> dict[str, str]:
    from_files: dict[str, str] = {}
    for item in items(service.get("label_file")):
        from_files |= env_files.read(context.existing_file(item), from_files, context)
        labels(part(item, {name: Node(value, item.place) for name, value in from_files.items()}))
    return from_files | (labels(service["labels"]) if "labels" in service else {})


def resolved(assignments: Node | None, context: Context) -> dict[str, str | None]:
    """A name without a value takes that of the caller's variable, if there is one."""
    return {name: _value(name, node, context) for name, node in entries(assignments).items()}


def _value(name: str, node: Node, context: Context) -> str | None:
    if node.value is None:
        variables = context.scope(node).variables
        return checked(variables[name], node.place) if name in variables else None
    if not isinstance(node.value, str | bool) and text(node) != node.written:
        context.warn(
            node.place, "YAML reads this as a number, which changes how it is spelt. Put it in quotes."
        )
    return text(node)
