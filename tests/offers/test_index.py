"""The index, kept up through changes, against a search that tries every count on every instance."""

import random

import pytest

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE
from gpufleet.inventory.v1.offer_service_pb2 import ListOffersRequest
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.offers.service import Offers
from gpufleet_inventory.store.derived_index import DerivedIndex
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_offers.index import Index
from gpufleet_offers.spec import parse_demand
from tests.support.offers import cards, host

MODELS = [("A100", 40), ("A100", 80), ("H100", 80)]


def any_host(chance, number, revision):
    kinds = chance.sample(MODELS, chance.randint(0, 2))
    instance = host(
        f"host-{number}",
        [card for model in kinds for card in cards(4, *model)],
        busy=chance.sample(range(8), chance.randint(0, 4)),
        cpus=chance.choice([32, 64]),
        blocks=chance.choice([None, 2, 4]),
        fleet=chance.choice("ab"),
        status=chance.choice([INSTANCE_STATUS_ONLINE] * 4 + [INSTANCE_STATUS_UNREACHABLE]),
        revision=revision,
    )
    instance.name += chance.choice(["", ".renamed"])
    return instance


def brute_force(cache, request):
    demand = parse_demand(gpu=request.gpu, cpu=request.cpu)
    for instance in sorted(cache, key=lambda each: each.name):
        every, held = (
            instance.info.accelerators,
            {each.accelerator_id for each in instance.usage.accelerators},
        )
        for name, gb in MODELS:
            idle = sum(
                (each.name, each.nominal_memory_gb) == (name, gb) and each.id not in held for each in every
            )
            counts = [
                count
                for count in range(1, idle + 1)
                if count in demand.gpu.count
                and not (instance.blocks and count * instance.blocks % len(every))
                and (not demand.cpus or instance.info.cpu_count * count // len(every) in demand.cpus)
            ]
            if (
                counts
                and instance.status == INSTANCE_STATUS_ONLINE
                and request.fleet in ("", instance.fleet)
                and name in (demand.gpu.names or [name])
                and (not demand.gpu.memory_gb or gb in demand.gpu.memory_gb)
            ):
                yield instance.name, name, gb, counts[0], idle


async def every_page(offers, request):
    while True:
        reply = await offers.ListOffers(request, Principal())
        assert len(reply.offers) <= request.page_size
        assert all(each.reasons for each in reply.near_misses)
        for each in reply.offers:
            yield each.instance, each.gpu.name, each.gpu.nominal_memory_gb, each.gpu.count, each.available
        if not reply.next_page_token:
            return
        request.page_token = reply.next_page_token


@pytest.mark.parametrize("seed", range(5))
async def test_the_index_agrees_with_brute_force(seed, monkeypatch):
    # So that the index must now and then be built anew.
    monkeypatch.setattr("gpufleet_inventory.store.instance_cache.REMEMBERED_REMOVALS", 1)
    chance = random.Random(seed)
    cache = InstanceCache([any_host(chance, number, number) for number in range(1, 21)], 20)
    offers = Offers(DerivedIndex(cache, Index))
    for _ in range(80):
        for _ in range(chance.randrange(5)):
            changed = any_host(chance, chance.randrange(25), cache.revision + 1)
            leaves = cache.by_id(changed.id) and chance.random() < 0.4
            cache.advance(changed.revision, [] if leaves else [changed], [changed.id] if leaves else [])
        parts = (
            ["A100", "A100,H100", "nvidia"],
            ["40GB", "41GB..", "1GB.."],
            ["1..", "2", "3..4", "..2", "5"],
        )
        request = ListOffersRequest(
            gpu=":".join(map(chance.choice, parts)),
            cpu=chance.choice(["", "", "12", "10..16", "..8"]),
            fleet=chance.choice(["", "a"]),
            page_size=chance.choice([1, 3, 100]),
        )
        assert [each async for each in every_page(offers, request)] == list(brute_force(cache, request))


async def test_a_change_between_pages_skips_nothing():
    cache = InstanceCache([host(name, cards(2), revision=1) for name in "abc"], 1)
    offers = Offers(DerivedIndex(cache, Index))
    first = await offers.ListOffers(ListOffersRequest(page_size=1), Principal())
    cache.advance(2, [host("b", cards(2), busy=(0,), revision=2)], ["id-a"])
    rest = await offers.ListOffers(ListOffersRequest(page_token=first.next_page_token), Principal())
    assert [(each.instance, each.available) for each in rest.offers] == [("b", 1), ("c", 2)]
