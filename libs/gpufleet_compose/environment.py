"""Builds a container's environment from `env_file` and `environment`."""

from gpufleet_compose import env_files
from gpufleet_compose.context import Context
from gpufleet_compose.interpolation import checked
from gpufleet_compose.values import Fields, choice, entries, fields, flag, items, required, text
from gpufleet_documents import Node

_FORMAT = choice({"raw": env_files.read_raw})


def environment(service: Fields, context: Context) -> dict[str, str | None]:
    """A variable without a value takes the image's away."""
    own = {name: _value(name, node, context) for name, node in entries(service.get("environment")).items()}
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
        from_files |= read(context.existing_file(path), {**from_files, **known, **context.variables}, context)
    return {**from_files, **own}


def _value(name: str, node: Node, context: Context) -> str | None:
    if node.value is None:
        return checked(context.variables[name], node.place) if name in context.variables else None
    if not isinstance(node.value, str | bool) and text(node) != node.written:
        context.warn(
            node.place, "YAML reads this as a number, which changes how it is spelt. Put it in quotes."
        )
    return text(node)
