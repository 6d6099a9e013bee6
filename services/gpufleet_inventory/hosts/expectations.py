"""Checks instances against their fleet's expected driver and GPUs, and reports mismatches."""

import copy
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING, Problem
from gpufleet.inventory.v1.fleet_service_pb2 import Expectation, Fleet
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.kubernetes_pb2 import SHARING_NONE
from gpufleet_drivers.platforms import cards
from gpufleet_drivers.versions import parse_range
from gpufleet_inventory.store.transactions import Change
from gpufleet_offers.devices import Kind
from gpufleet_offers.matching import kind_misses
from gpufleet_offers.spec import parse_gpu

CODES = ("unexpected_driver", "unexpected_gpus")


class Expected:
    """One fleet's parsed expectation, which adds problems to the instances that differ.

    A malformed expectation is refused.
    """

    def __init__(self, expect: Expectation) -> None:
        self._driver = parse_range(expect.driver) if expect.driver else None
        self._gpu = parse_gpu(expect.gpu) if expect.gpu else None
        self._gpu_text = expect.gpu

    def marked(self, instance: Instance) -> Instance:
        """Alters the instance, so that it has these problems just if it differs."""
        if instance.HasField("info"):
            problems = instance.info.problems
            for place in reversed(range(len(problems))):
                if problems[place].code in CODES:
                    del problems[place]
            for problem in self._problems(instance):
                problems.insert(sum(other.severity >= problem.severity for other in problems), problem)
        return instance

    def imposed(self, change: Change, members: Iterable[Instance]) -> Change:
        """The change to a fleet, and with it every member that this expectation alters."""
        covered = {*change.removed_ids, *(instance.id for instance in change.updated)}
        pairs = (
            (instance, self.marked(copy.deepcopy(instance)))
            for instance in members
            if instance.id not in covered
        )
        return replace(
            change,
            added=[*map(self.marked, change.added)],
            updated=[*map(self.marked, change.updated), *(new for old, new in pairs if new != old)],
        )

    def _problems(self, instance: Instance) -> Iterator[Problem]:
        version = instance.gpu_driver.version
        if self._driver and version not in self._driver:
            yield Problem(
                code="unexpected_driver",
                severity=SEVERITY_WARNING,
                message=f"The fleet expects driver {self._driver.text}, and the host has "
                f"{version or 'none whose version is known'}.",
                cause="The driver was changed, or was left out of an upgrade.",
                fix="Install a driver in that range, or change `expect` in the fleet's file and apply it.",
            )
        if not self._gpu:
            return
        lost = {problem.accelerator_id for problem in instance.info.problems if problem.code == "gpu_lost"}
        kinds = Counter(
            _kind(accelerator) for accelerator in cards(instance.info) if accelerator.id not in lost
        )
        if (
            sum(count for kind, count in kinds.items() if not kind_misses(self._gpu, kind))
            not in self._gpu.count
        ):
            has = " and ".join(_spec(kind, count) for kind, count in kinds.items())
            yield Problem(
                code="unexpected_gpus",
                severity=SEVERITY_WARNING,
                message=f"The fleet expects {self._gpu_text}, and the host has {has or 'no GPU'}.",
                cause="A card is lost or was swapped, or the host is in the wrong fleet.",
                fix="Check the host's cards, or change `expect` in the fleet's file and apply it.",
            )


NOTHING = Expected(Expectation())


def marked(instance: Instance, fleets: Mapping[str, Fleet]) -> Instance:
    """Applies the expectation of the instance's fleet. Call it before fresh facts are compared with old."""
    fleet = fleets.get(instance.fleet)
    return (_parsed(fleet.expect.SerializeToString()) if fleet else NOTHING).marked(instance)


@functools.lru_cache
def _parsed(expectation: bytes) -> Expected:
    return Expected(Expectation.FromString(expectation))


def _kind(card: Accelerator) -> Kind:
    return Kind(card.vendor, card.name, card.nominal_memory_gb, card.profile, SHARING_NONE)


def _spec(kind: Kind, count: int) -> str:
    memory = f":{kind.nominal_memory_gb}GB" if kind.nominal_memory_gb else ""
    return f"{kind.name or kind.vendor}{memory}:{count}"
