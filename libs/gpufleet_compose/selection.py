"""Chooses the services to deploy, by profile and by name."""

from collections.abc import Callable, Collection, Iterable

from gpufleet_compose.builds import base_services
from gpufleet_compose.context import Context
from gpufleet_compose.dependencies import named_dependencies
from gpufleet_compose.values import Fields, entries, key_place, spelt, texts
from gpufleet_documents import Node, suggestion
from gpufleet_rpc.errors import FailedPreconditionError, quoted


def enabled(section: Node, profiles: Collection[str], names: Collection[str], context: Context) -> Fields:
    """With `names`, those and what they depend on. Naming a service chooses its profiles."""
    nodes = entries(section)
    refuse_unknown(names, nodes)
    wanted_by = {name: set(texts(entries(node).get("profiles"))) for name, node in nodes.items()}
    known = {profile for own in wanted_by.values() for profile in own}
    # Compose splits the variable as it is, so with no profile chosen the empty one is.
    listed = profiles or context.variables.get("COMPOSE_PROFILES", "").split(",")
    chosen = {profile.strip() for profile in listed}
    for unknown in sorted(chosen - known - {"*", ""}):
        context.warn(
            key_place(section), f"A chosen profile has no service. {suggestion(unknown, known)}".strip()
        )
    active = known if "*" in chosen else chosen.union(*(wanted_by[name] for name in names))
    found = {name: node for name, node in nodes.items() if not wanted_by[name] or active & wanted_by[name]}
    if not found:
        raise key_place(section).error("Every service is in a profile that is not chosen. Pass --profile.")
    return _reached(found, names, named_dependencies) if names else found


def with_base_images(section: Node, names: Collection[str]) -> Fields:
    """Those services, and the ones whose images their builds read."""
    return _reached(entries(section), names, lambda service: map(spelt, base_services(service)))


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f"It has {', '.join(known)}."
            raise FailedPreconditionError(f"The project has no service {quoted(name)}. {hint}")


def _reached(nodes: Fields, start: Collection[str], edges: Callable[[Fields], Iterable[str]]) -> Fields:
    reached, waiting = set(), list(start)
    while waiting:
        if (name := waiting.pop()) in nodes and name not in reached:
            reached.add(name)
            waiting += edges({key: node for key, node in entries(nodes[name]).items() if node.value})
    return {name: node for name, node in nodes.items() if name in reached}
