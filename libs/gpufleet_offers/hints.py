"""Writes hints for a request that nothing satisfies, such as the model that may have been meant."""

import difflib
from collections.abc import Iterable, Iterator

from gpufleet_offers import matching
from gpufleet_offers.devices import Kind
from gpufleet_offers.index import EVERY_FLEET, Index
from gpufleet_offers.spec import Demand, GpuSpec
from gpufleet_rpc.errors import quoted

_MAX_NAMES = 3
_USUAL_COUNT = 8
# A count in this range is far more likely to be a model number, such as 4090.
_MODEL_NUMBERS = range(1000, 10_000)


def hints(index: Index, demand: Demand, fleet: str) -> Iterator[str]:
    kinds = list(index.by_kind(EVERY_FLEET))
    if not kinds:
        yield "No instance has a supported accelerator."
    elif not index.by_kind(fleet):
        yield f"No fleet named {quoted(fleet)} has a supported accelerator.{_suggestion(fleet, index.fleets)}"
    yield from _about_count(demand.gpu, kinds)
    known = {alias for kind in kinds for alias in matching.model_aliases(kind)}
    unknown = [name for name in demand.gpu.names if matching.normalized(name) not in known]
    for name in unknown[:_MAX_NAMES] if kinds else ():
        models = {kind.name for kind in kinds if kind.name} | {kind.vendor for kind in kinds}
        yield f"No instance has a model named {quoted(name)}.{_suggestion(name, models)}"


def _about_count(spec: GpuSpec, kinds: list[Kind]) -> Iterator[str]:
    if spec.count.low != spec.count.high:
        return
    number = int(spec.count.low)
    sizes = {kind.nominal_memory_gb for kind in kinds if not matching.kind_misses(spec, kind)}
    if number == 0:
        yield "A count of 0 asks for no accelerator. For hosts without one, see `gpufleet fleet`."
    elif number in _MODEL_NUMBERS:
        owned = min((kind.name for kind in kinds if str(number) in kind.name), key=len, default=None)
        yield f"{number} is read as a count. For the model, write {owned or f'RTX{number}'}."
    elif number > _USUAL_COUNT and not spec.memory_gb and number in sizes:
        yield f"{number} is read as a count. For a size, write {number}GB."


def _suggestion(typed: str, choices: Iterable[str]) -> str:
    by_normalized = {
        matching.normalized(choice): choice for choice in sorted(choices) if matching.normalized(choice)
    }
    wanted = matching.normalized(typed)
    overlapping = [choice for choice in by_normalized if wanted and (choice in wanted or wanted in choice)]
    close = overlapping or difflib.get_close_matches(wanted, by_normalized, cutoff=0.7)
    return (
        f" Did you mean {' or '.join(by_normalized[choice] for choice in close[:_MAX_NAMES])}?"
        if close
        else ""
    )
