"""The fleet's counts. They catch up when someone asks, so they cost nothing at rest."""

import asyncio
from collections import Counter, defaultdict

from gpufleet.inventory.v1.metrics_service_pb2 import Gauge
from gpufleet_inventory import gauges
from gpufleet_inventory.gauges import Definition, Mark
from gpufleet_inventory.view import View
from gpufleet_rpc.request_counts import OTHER

# Of one gauge: how many combinations of its open labels are told apart.
MAX_GROUPS = 200
_INSTANCES_A_TURN = 100


class Summary:
    def __init__(self, view: View) -> None:
        self._view = view
        self._revision = 0
        self._marks_by_id: dict[str, Counter[Mark]] = {}
        self._totals: Counter[Mark] = Counter()
        self._catching_up = asyncio.Lock()

    async def gauges(self) -> list[Gauge]:
        # A scraper that gives up on the first, long pass does not make the next one start over.
        await asyncio.shield(self._catch_up())
        return [self._gauge(definition) for definition in gauges.ALL]

    async def _catch_up(self) -> None:
        async with self._catching_up:
            removed = self._view.removed_after(self._revision)
            if removed is None:
                self._revision, self._marks_by_id, self._totals = 0, {}, Counter()
            for removed_id in removed or ():
                self._totals.subtract(self._marks_by_id.pop(removed_id, ()))
            changed, revision = self._view.changed_after(self._revision), self._view.revision
            for number, entry in enumerate(changed, start=1):
                self._totals.subtract(self._marks_by_id.get(entry.instance.id, ()))
                self._marks_by_id[entry.instance.id] = marks = Counter(gauges.marks(entry.instance))
                self._totals.update(marks)
                if number % _INSTANCES_A_TURN == 0:
                    await asyncio.sleep(0)
            self._revision, self._totals = revision, +self._totals

    def _gauge(self, definition: Definition) -> Gauge:
        groups: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for mark, count in self._totals.items():
            if mark.gauge is definition:
                groups[mark.open_values][mark.closed_value] = count
        largest_first = sorted(groups, key=lambda values: (-groups[values].total(), values))
        overflow = (OTHER,) * len(definition.open_labels)
        for values in largest_first[MAX_GROUPS:]:
            groups[overflow].update(groups.pop(values))
        names = [*definition.open_labels, *filter(None, [definition.closed_label])]
        gauge = Gauge(name=definition.name, description=definition.description, label_names=names)
        for values, counts in sorted(groups.items()):
            for closed in sorted({*definition.always, *counts}):
                gauge.series.add(label_values=[*values, closed][: len(names)], count=counts[closed])
        return gauge
