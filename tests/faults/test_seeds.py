"""A fleet under load goes through every fault, in the order and the overlap that a seed gives."""

import asyncio
import contextlib
import os

import pytest

from tests.support.faults import promises
from tests.support.faults.fleet import Fleet
from tests.support.faults.injecting import Faults
from tests.support.faults.load import Load

FIRST_SEED = int(os.environ.get("GPUFLEET_TEST_SEED", 1))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("GPUFLEET_TEST_SEEDS", 1)))


@pytest.mark.own_database
@pytest.mark.timeout(600)
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.parametrize("seed", SEEDS)
async def test_nothing_is_lost_or_held_twice_and_all_agree(seed, database, shell, services):
    async with contextlib.AsyncExitStack() as stack:
        fleet = Fleet(shell, stack)
        await fleet.start(database, rogue=await services.peer("watch", "get"))
        load = Load(fleet, seed)
        async with asyncio.TaskGroup() as group:
            audits = (promises.keep_auditing(fleet, host, load) for host in fleet.hosts)
            onlookers = [group.create_task(each) for each in (load.keep_watching(), *audits)]
            async with load.running(group):
                await Faults(fleet, load, seed).strike()
            await promises.come_true(fleet, load)
            for each in onlookers:
                each.cancel()
        promises.check_no_service_failed(fleet)
