"""Each fault, and the order in which a seed has them strike."""

import asyncio
import collections
import random
import signal
import time

from gpufleet_rpc import lifecycle
from tests.support.faults.garbage import garbage
from tests.support.services import info_of
from tests.support.waiting import eventually

# The answers that clients get between two faults, so that each strikes a fleet at work.
_ANSWERS_BETWEEN = 10
# Longer than a replica may be silent and keep its hosts.
_LONG_SECONDS = 20


class Faults:
    def __init__(self, fleet, load, seed):
        self._fleet, self._load, self._seed = fleet, load, seed
        self._turns = collections.defaultdict(asyncio.Lock)
        self._start = time.monotonic()

    async def strike(self):
        """Returns when all have passed."""
        fleet, chance = self._fleet, random.Random(self._seed)

        def a_host():
            return chance.choice(fleet.hosts)

        def a_replica():
            return chance.choice(fleet.replicas)

        # These take long to be noticed, so they begin early.
        slow = [(self.half_open, a_host().relay), (self.freeze, a_replica())]
        quick = [
            *((self.kill, each) for each in fleet.services),
            *((self.jump_clock, each) for each in (a_host().shim, a_replica())),
            (self.freeze, a_host().shim),
            (self.partition, a_host().relay),
            (self.fill_disk, a_host().shim),
            (self.send_garbage, fleet.rogue),
            (self.flood, fleet.rogue),
        ]
        if fleet.postgres:
            slow += [
                (each, chance.choice(fleet.database_relays)) for each in (self.half_open, self.partition)
            ]
            quick += [(self.restart, fleet.postgres), (self.crash, fleet.postgres)]
        else:
            quick += [(self.fill_disk, a_replica())]
        chance.shuffle(quick)
        early, late = slow + quick[:4], quick[4:]
        chance.shuffle(early)
        async with asyncio.TaskGroup() as group:
            for fault, target in early + late:
                comes_with_the_last = chance.random() < 0.2
                goal = self._load.acknowledged + (0 if comes_with_the_last else _ANSWERS_BETWEEN)
                await eventually(lambda goal=goal: self._load.acknowledged >= goal)
                await asyncio.sleep(chance.uniform(0, 1))
                group.create_task(self._in_turn(fault, target, chance.random()))

    async def _in_turn(self, fault, target, seed):
        # A process can lose its disk or its clock at any time. It cannot be frozen while it is dead.
        async with self._turns[target, fault in (self.fill_disk, self.jump_clock) and fault]:
            what = f"{fault.__name__} {getattr(target, 'name', '')}".strip()
            self._tell(what)
            await fault(target, random.Random(seed))
            self._tell(f"{what} is over")

    async def kill(self, service, chance):
        service.check_is_alive()
        service.kill()
        await asyncio.sleep(chance.uniform(0, 1))
        await service.start()

    async def freeze(self, service, chance):
        service.signal(signal.SIGSTOP)
        await asyncio.sleep(self._outage(chance, service in self._fleet.replicas))
        service.signal(signal.SIGCONT)

    async def partition(self, relay, chance):
        with relay.partitioned():
            await asyncio.sleep(self._outage(chance, relay in self._fleet.database_relays))

    async def half_open(self, relay, chance):
        await eventually(lambda: relay.links)
        relay.leave_half_open(close_caller=relay in self._fleet.database_relays and chance.random() < 0.5)

    async def restart(self, postgres, chance, crash=False):
        await asyncio.to_thread(postgres.stop, crash=crash)
        await asyncio.sleep(chance.uniform(0, 2))
        await asyncio.to_thread(postgres.start)

    async def crash(self, postgres, chance):
        await self.restart(postgres, chance, crash=True)

    async def fill_disk(self, service, chance):
        """Until a client has met it. SQLite first uses up the room that its log already has."""
        signs = ("disk is full", "disk I/O") if service in self._fleet.replicas else ("cannot save",)
        setbacks, before = self._load.setbacks, len(self._load.setbacks)
        async with lifecycle.in_background(service.disk.keep_full(service.pid)):
            await eventually(lambda: any(sign in each for each in setbacks[before:] for sign in signs))
            await asyncio.sleep(chance.uniform(0.5, 3))

    async def jump_clock(self, service, chance):
        for direction in chance.sample([1, -1], 2):
            service.set_clock(direction * chance.choice([90, 3600, 20 * 3600]))
            await asyncio.sleep(chance.uniform(2, 4))
        service.set_clock(0)

    async def send_garbage(self, rogue, chance):
        await self._report(rogue, (garbage(chance) for _ in range(15)), 0.25)

    async def flood(self, rogue, chance):
        drivers = (f"570.{number}" for number in range(2000))
        await self._report(
            rogue, (info_of(driver=each, count=chance.randint(1, 8)) for each in drivers), 0.001
        )

    async def _report(self, rogue, reports, pause):
        for each in reports:
            rogue.report(each)
            await asyncio.sleep(pause)
        rogue.report(info_of(hostname="recovered"))

    def _outage(self, chance, of_a_replica):
        may_be_long = of_a_replica and self._fleet.postgres and chance.random() < 0.6
        return _LONG_SECONDS if may_be_long else chance.uniform(1, 7)

    def _tell(self, text):
        print(f"{time.monotonic() - self._start:5.1f} s, {self._load.acknowledged} answers: {text}")
