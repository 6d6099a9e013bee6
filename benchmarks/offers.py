"""The first page of offers over a large and varied fleet."""

import random
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import grpc

from benchmarks import databases
from benchmarks.harness import Bench, Result, median_ms
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, Instance
from gpufleet.inventory.v1.inventory_service_pb2 import GetInstanceRequest
from gpufleet.inventory.v1.inventory_service_pb2_grpc import InventoryServiceStub
from gpufleet.inventory.v1.offer_service_pb2 import ListOffersRequest
from gpufleet.inventory.v1.offer_service_pb2_grpc import OfferServiceStub
from gpufleet_rpc.paging import DEFAULT_PAGE_SIZE
from gpufleet_sim.fleet import SERVERS

INSTANCES = 10_000
_REQUESTS = {
    "any GPU": (ListOffersRequest(gpu="1.."), DEFAULT_PAGE_SIZE),
    "no such GPU": (ListOffersRequest(gpu="B200:8"), 0),
    "no such host": (ListOffersRequest(gpu="1..", memory="8TB"), 0),
}


def first_page(bench: Bench) -> Iterator[Result]:
    databases.fill(None, Path(bench.environment["GPUFLEET_STATE_DIR"]), list(_instances(bench.folder)))
    with grpc.insecure_channel(bench.inventory(), [("grpc.enable_http_proxy", 0)]) as channel:
        inventory, offers = InventoryServiceStub(channel), OfferServiceStub(channel)
        one = GetInstanceRequest(name="node-1")
        for what, (request, expected) in _REQUESTS.items():
            reply = offers.ListOffers(request)
            if len(reply.offers) != expected or bool(reply.near_misses) == bool(expected):
                raise RuntimeError(f"The reply for {what} is not the one to be measured.")
            measured, baseline = median_ms(
                300, partial(offers.ListOffers, request), partial(inventory.GetInstance, one)
            )
            yield Result(f"Offers, {INSTANCES:,} hosts, {what}", measured, baseline, "GetInstance", "ms", 10)


def _instances(folder: Path) -> Iterator[Instance]:
    """Nodes, because the inventory does not dial those. They differ as the hosts of a busy fleet do."""
    chance = random.Random(0)
    models = [model.build(folder / model.name).detect() for model in SERVERS]
    for number in range(1, INSTANCES + 1):
        model = chance.choice(models)
        instance = Instance(
            id=str(uuid.UUID(int=number)),
            name=f"node-{number}",
            revision=number,
            fleet=f"fleet-{number % 10}",
            status=INSTANCE_STATUS_ONLINE,
            info=model.info,
            health=model.health,
        )
        instance.kubernetes.schedulable = chance.random() > 0.02
        instance.info.cpu_count, memory_gib = chance.choice([(96, 768), (128, 1024), (224, 2048)])
        instance.info.memory_mib = memory_gib * 1000 + chance.randrange(32)
        for accelerator in chance.sample(list(instance.info.accelerators), chance.randrange(9)):
            instance.usage.accelerators.add(accelerator_id=accelerator.id).holders.add(name="train")
        yield instance
