"""Stock as the API shows it."""

from collections import Counter

from gpufleet.inventory.v1.offer_service_pb2 import Offer, OfferedGpu
from gpufleet_offers.stock import Stock


def offer(stock: Stock, count: int) -> Offer:
    """All but the instance and its fleet."""
    return Offer(
        gpu=gpu(stock, count),
        available=stock.idle,
        cpu_count=stock.cpus_with(count) or None,
        memory_mib=stock.memory_mib_with(count) or None,
        free_shares=stock.free_shares,
        simulated=stock.simulated,
        notes=[
            *(f"tainted with {taint}" for taint in stock.taints),
            *(
                f"{many} {each.name.lower().replace('_', ' ')}"
                for each, many in Counter(stock.unsound).items()
            ),
            *map(_as_phrase, stock.notes),
        ],
    )


def gpu(stock: Stock, count: int) -> OfferedGpu:
    return OfferedGpu(
        vendor=stock.kind.vendor,
        name=stock.kind.name or None,
        memory_mib=stock.gpu_memory_mib or None,
        nominal_memory_gb=stock.kind.nominal_memory_gb or None,
        count=count,
        sharing=stock.kind.sharing,
        profile=stock.kind.profile or None,
    )


def _as_phrase(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:].rstrip(".")
