"""Instances of every kind of host and Kubernetes node, each also in several states."""

import copy
import random

from gpufleet.common.v1 import usage_pb2
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE, Instance
from gpufleet_kubernetes import node_files
from gpufleet_sim import fleet
from gpufleet_sim.tree import Tree
from tests.support import needs
from tests.support.hosts import detect, unpack

_HOSTS = ("../cases/hosts/*.json", "*/hosts/*.json")
_NODES = ("../cases/nodes/*.json", "kubernetes/nodes/*.json")


def instances(folder):
    snapshots = {model.name: model.build(folder / model.name).detect() for model in fleet.DEMO}
    for number, name in enumerate(_corpus(_HOSTS)):
        unpack(tree := Tree(folder / str(number)), name)
        snapshots[name] = detect(tree)
    found = [Instance(name="facts-unknown"), Instance(name="no-facts", info={}, health={}, usage={})]
    found += [
        Instance(name=name, info=snapshot.info, health=snapshot.health, usage=snapshot.usage)
        for name, snapshot in snapshots.items()
    ]
    found += [node for name in _corpus(_NODES) for node in node_files.read(needs.corpus_file(name))]
    for instance in found:
        instance.status = INSTANCE_STATUS_ONLINE
    chance = random.Random(0)
    return found + [_in_another_state(instance, chance) for instance in found for _ in range(3)]


def _corpus(patterns):
    return [name for pattern in patterns for name in needs.corpus_names(pattern)]


def _in_another_state(original, chance):
    instance = copy.deepcopy(original)
    instance.simulated, instance.observe_only = chance.random() < 0.2, chance.random() < 0.2
    if chance.random() < 0.1:
        instance.status = INSTANCE_STATUS_UNREACHABLE
    if chance.random() < 0.1:
        instance.usage.cordon_reason = "new fans"
    del instance.usage.accelerators[:]
    for accelerator in instance.info.accelerators:
        if chance.random() < 0.1:
            continue
        state = chance.choice(usage_pb2.AcceleratorState.values())
        usage = instance.usage.accelerators.add(accelerator_id=accelerator.id, state=state)
        if chance.random() < 0.2:
            usage.cordon_reason = chance.choice(["", "noisy"])
        for _ in range(chance.choice([0, 0, 1, 2])):
            user = chance.choice([None, "ada", "bob"])
            usage.holders.add(name=chance.choice(["python3", "vllm"]), user=user, pid=chance.randrange(9999))
    return instance
