"""Many clients allocate and release while the shims and the inventory are killed at random."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from gpufleet import errors
from gpufleet.client import Client
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.waiting import until

SEED = int(os.environ.get("GPUFLEET_TEST_SEED", 1))
ROUNDS = int(os.environ.get("GPUFLEET_TEST_ROUNDS", 2))
CLIENTS = 6


def until_answered(call):
    """Repeats a call for as long as its outcome is unknown. A refusal is False."""

    def attempt():
        try:
            return [call()]
        except (errors.ResourceExhaustedError, errors.FailedPreconditionError):
            return [False]
        except errors.NotFoundError:
            raise
        except errors.GpufleetError:
            return None

    return until(attempt)[0]


class Witness:
    """What the clients were told. A GPU is theirs from the reply until they ask to release it."""

    def __init__(self):
        self.held, self.acknowledged, self._lock = {}, 0, threading.Lock()

    def got(self, allocation):
        with self._lock:
            theirs = {each for other in self.held.values() for each in other.accelerator_ids}
            assert theirs.isdisjoint(allocation.accelerator_ids), "a GPU was handed out twice"
            self.held[allocation.id] = allocation
            self.acknowledged += 1

    def giving_back(self, allocation):
        with self._lock:
            del self.held[allocation.id]


def work(number, client, witness, stopping):
    chance, mine, count = random.Random(f"{SEED} {number}"), [], 0
    while not stopping.is_set():
        if mine and chance.random() < 0.4 * len(mine):
            allocation, repeat = mine.pop(chance.randrange(len(mine)))
            assert until_answered(repeat) == allocation, "an acknowledged allocation was lost"
            witness.giving_back(allocation)
            assert until_answered(lambda name=allocation.id: client.release(name)) is None
            continue
        count += 1

        def request(spec=str(chance.randint(1, 3)), request_id=f"{number}-{count}"):  # noqa: B008
            return client.allocate(spec, request_id=request_id)

        if allocation := until_answered(request):
            witness.got(allocation)
            mine.append((allocation, request))
        else:
            time.sleep(0.05)


def test_no_gpu_is_booked_twice_and_no_allocation_is_lost(shell, tmp_path):
    trees = [Tree(tmp_path / name) for name in "ab"]
    for tree in trees:
        add_nvidia(tree)
    address = shell.environment["GPUFLEET_SERVER"]
    starts = [
        lambda: shell.inventory(listen=address),
        *(lambda tree=tree: shell.shim(tree.root) for tree in trees),
    ]
    processes = [start() for start in starts]
    chance, witness, stopping = random.Random(SEED), Witness(), threading.Event()
    with Client(address, token="", state_dir=shell.state_dir) as client, ThreadPoolExecutor(CLIENTS) as pool:
        for tree in trees:
            client.add_instance(f"unix:{tmp_path}/shim-{tree.root.name}/shim.sock", name=tree.root.name)
        workers = [pool.submit(work, number, client, witness, stopping) for number in range(CLIENTS)]
        try:
            for victim in chance.sample([0, 1, 2] * ROUNDS, 3 * ROUNDS):
                goal = witness.acknowledged + chance.randint(5, 25)
                until(lambda goal=goal: witness.acknowledged >= goal or any(each.done() for each in workers))
                time.sleep(chance.random() / 20)
                processes[victim].stop(signal.SIGKILL)
                processes[victim] = starts[victim]()
                processes[victim].wait_for("listening")
        finally:
            stopping.set()
        for worker in workers:
            worker.result()
        until(
            lambda: (
                {each.id: each for each in until_answered(lambda: list(client.list_allocations()))}
                == witness.held
            )
        )
        booked = Counter(gpu for each in witness.held.values() for gpu in each.accelerator_ids)
        assert set(booked.values()) == {1}
