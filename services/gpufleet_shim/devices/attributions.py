"""Stores who asked for each change to the checkpoint, in the same write as that change."""

from collections.abc import Iterable, Iterator

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.user_pb2 import Attribution, Requester
from gpufleet_shim.devices import keys
from gpufleet_shim.devices.checkpoint import HOST, Checkpoint
from gpufleet_shim.state.answers import remember

MAX_ATTRIBUTIONS = 64

# The kind of the event that it leads to, and its subject.
_Change = tuple[str, str]


def note(draft: Checkpoint, changes: Iterable[_Change], requester: Requester | None) -> None:
    """A change that nobody asked for drops the name that an earlier one of its kind has left."""
    for kind, subject in changes:
        key = f"{kind} {subject}"
        draft.attributions.pop(key, None)
        if requester and requester.token_name:
            names = [requester.token_name, requester.user.name]
            draft.attributions = remember(draft.attributions, key, names, MAX_ATTRIBUTIONS)


def changes_between(before: Checkpoint, after: Checkpoint, present: list[Accelerator]) -> Iterator[_Change]:
    yield from _beyond(after, before, present, "allocated", "gpus_taken", "cordoned")
    yield from _beyond(before, after, present, "released", "gpus_returned", "uncordoned")


def messages(checkpoint: Checkpoint) -> Iterator[Attribution]:
    for key, (token_name, user) in checkpoint.attributions.items():
        kind, _, subject = key.partition(" ")
        yield Attribution(kind=kind, subject=subject, token_name=token_name, user=user)


def _beyond(one: Checkpoint, other: Checkpoint, present: list[Accelerator], *kinds: str) -> Iterator[_Change]:
    """What one checkpoint has and the other lacks."""
    of_allocations, of_projects, of_cordons = kinds
    yield from ((of_allocations, name) for name in one.allocations.keys() - other.allocations.keys())
    for name, hold in one.projects.items():
        twin = other.projects.get(name)
        if twin is None or twin.owner != hold.owner or not set(hold.keys) <= set(twin.keys):
            yield of_projects, name
    for key in one.cordons.keys() - other.cordons.keys():
        subjects = [HOST] if key == HOST else [accelerator.id for accelerator in keys.covered(key, present)]
        yield from ((of_cordons, subject) for subject in subjects)
