"""What may have been meant by a request that nothing satisfies."""

import difflib
from collections.abc import Iterable, Iterator

from gpufleet_offers import matching
from gpufleet_offers.devices import Kind
from gpufleet_offers.index import EVERY_FLEET, Index
from gpufleet_offers.spec import Demand, GpuSpec
from gpufleet_rpc.errors import quoted

_MAX_NAMES = 3
_USUAL_COUNT = 8
# No host has so many, and cards are known by such numbers.
_MODEL_NUMBERS = range(1000, 10_000)


def hints(index: Index, demand: Demand, fleet: str) -> Iterator[str]:
    kinds = list(index.shelves(EVERY_FLEET))
    if not kinds:
        yield "No instance has a supported accelerator."
    elif not index.shelves(fleet):
        yield f"No fleet named {quoted(fleet)} has a supported accelerator.{_suggestion(fleet, index.fleets)}"
    yield from _about_count(demand.gpu, kinds)
    known = {spelling for kind in kinds for spelling in matching.spellings(kind)}
    unknown = [name for name in demand.gpu.names if matching.plain(name) not in known]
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
    by_plain = {matching.plain(choice): choice for choice in sorted(choices) if matching.plain(choice)}
    wanted = matching.plain(typed)
    overlapping = [each for each in by_plain if wanted and (each in wanted or wanted in each)]
    close = overlapping or difflib.get_close_matches(wanted, by_plain, cutoff=0.7)
    return f" Did you mean {' or '.join(by_plain[each] for each in close[:_MAX_NAMES])}?" if close else ""
