"""Stores what the shims report."""

import asyncio

import tenacity

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE, Instance
from gpufleet_inventory.ledger import Ledger
from gpufleet_inventory.observations import Facts, Observation, observed
from gpufleet_inventory.store import Change
from gpufleet_rpc import errors, logs

# Bounds the writes that a shim can cause by flooding.
_BATCH_PAUSE_SECONDS = 0.05

log = logs.logger("inventory")


class Reports:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._unstored: dict[str, Observation] = {}
        self._has_unstored = asyncio.Event()
        # The last reports of instances that turned out to be another one's machine.
        self._duplicates: dict[str, Observation] = {}

    def observe(self, instance_id: str, observation: Observation) -> None:
        earlier = self._unstored.get(instance_id) or self._duplicates.pop(instance_id, None)
        self._unstored[instance_id] = earlier.followed_by(observation) if earlier else observation
        self._has_unstored.set()

    def discard(self, instance_id: str) -> None:
        """For an instance that is followed no longer. A duplicate of it may now take its place."""
        self._unstored.pop(instance_id, None)
        self._duplicates.pop(instance_id, None)
        self._unstored = self._duplicates | self._unstored
        self._duplicates = {}
        self._has_unstored.set()

    async def keep_storing(self) -> None:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Exception),
            wait=tenacity.wait_random_exponential(0.5, min=0.5, max=10),
            before_sleep=_log_failure,
        )
        while await self._has_unstored.wait():
            await retrying(self._store)
            await asyncio.sleep(_BATCH_PAUSE_SECONDS)

    async def _store(self) -> None:
        """All that is waiting goes in one transaction, and what changes nothing in none."""
        async with self._ledger.writing:
            self._has_unstored.clear()
            batch = dict(self._unstored)
            changes: list[tuple[Instance, Instance]] = []
            claimed: dict[str, Instance] = {}
            for instance_id, observation in batch.items():
                if before := self._ledger.view.by_id(instance_id):
                    after = observed(before, self._once_a_machine(before, observation, claimed))
                    after = self._ledger.expectations.marked(after)
                    changes += [(before, after)] if after != before else []
            if changes:
                await self._ledger.commit(Change(updated=[after for _, after in changes]))
            for instance_id, observation in batch.items():
                if self._unstored[instance_id] is observation:
                    del self._unstored[instance_id]
        for before, after in changes:
            _log_change(before, after)

    def _once_a_machine(
        self, instance: Instance, observation: Observation, claimed: dict[str, Instance]
    ) -> Observation:
        info = observation.facts.info if observation.facts else None
        if info and info.shim_id:
            owner = self._ledger.view.with_shim(info.shim_id) or claimed.setdefault(info.shim_id, instance)
            if owner.id != instance.id:
                self._duplicates[instance.id] = observation
                return Observation(Facts(), f"It is the same machine as {owner.name}. Remove one of the two.")
        self._duplicates.pop(instance.id, None)
        return observation


def _log_failure(attempt: tenacity.RetryCallState) -> None:
    # The ledger has logged a failure of the database.
    if attempt.outcome and not isinstance(error := attempt.outcome.exception(), errors.UnavailableError):
        log.error("reports could not be stored", exc_info=error)


def _log_change(before: Instance, after: Instance) -> None:
    if after.status == INSTANCE_STATUS_UNREACHABLE:
        if before.status != after.status:
            log.warning("instance unreachable", instance=after.name, reason=after.status_message)
    elif not after.simulated and (before.status, before.info) != (after.status, after.info):
        event = "instance changed" if before.status == after.status else "instance online"
        log.info(event, instance=after.name, driver=after.gpu_driver.version or None)
