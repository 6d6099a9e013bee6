import pytest

from gpufleet.inventory.v1 import instance_pb2
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesNode
from gpufleet_offers import search
from gpufleet_offers.spec import parse_demand
from tests.support.offers import cards, host


def ask(*instances, **specs):
    return search.all_offers(instances, parse_demand(**specs))


def offered(*instances, **specs):
    return [(each.gpu.name, each.gpu.count, each.available) for each in ask(*instances, **specs).offers]


def why(*instances, **specs):
    return [(each.code, each.message) for each in ask(*instances, **specs).near_misses[0].reasons]


@pytest.mark.parametrize(
    ("gpu", "count"),
    [("", 1), ("h100:2", 2), ("A100,H100:80GB:3..4", 3), ("NVIDIA:24GB..", 1), ("..4", 1), ("6..", 6)],
)
def test_the_count_is_the_fewest_that_satisfy(gpu, count):
    assert offered(host("a", cards(8), busy=(0, 5)), gpu=gpu) == [("H100", count, 6)]


@pytest.mark.parametrize(
    ("specs", "code", "message"),
    [
        ({"gpu": "amd"}, "vendor", "the vendor is nvidia, not amd"),
        ({"gpu": "H10,H1000"}, "name", "the model is H100, not H10 or H1000"),
        ({"gpu": "96GB.."}, "gpu_memory", "each has 80GB, not at least 96GB"),
        ({"gpu": "16"}, "count", "it has 8, not 16"),
        ({"gpu": "8"}, "unusable", "7 of 8 can take work, and it takes 8"),
        ({"gpu": "7"}, "busy", "6 of 8 idle, and it takes 7"),
        ({"cpu": "50"}, "busy", "6 of 8 idle, and it takes 7"),
        ({"gpu": "2", "cpu": "32"}, "cpu", "the CPU count that goes with 2 of them is 16, not at least 32"),
        ({"memory": "1TB"}, "memory", "the memory that goes with 8 of them is 512GB, not at least 1024GB"),
    ],
)
def test_a_near_miss_says_why(specs, code, message):
    assert why(host("a", cards(7) + cards(1, allocatable=False), busy=(0,)), **specs) == [(code, message)]


def test_kinds_are_never_mixed():
    mixed = host("a", cards(2, "A100", 40) + cards(1, "A100", 80) + cards(1))
    assert offered(mixed) == [("A100", 1, 2), ("A100", 1, 1), ("H100", 1, 1)]
    assert offered(mixed, gpu="A100,H100:3") == []


def test_like_cards_that_report_different_sizes_are_one_kind():
    [offer] = ask(
        host("a", cards(1, "L40", 48, memory_mib=49140) + cards(1, "L40", 48, memory_mib=46068))
    ).offers
    assert (offer.available, offer.gpu.memory_mib) == (2, 46068)


def test_what_is_unknown_is_offered_unless_it_is_asked_for():
    unknown = host("a", cards(2, None, None), cpus=0, memory_gb=0)
    [offer] = ask(unknown, gpu="nvidia:2").offers
    assert [field.name for field, _ in offer.gpu.ListFields()] == ["vendor", "count", "sharing"]
    assert not offer.HasField("cpu_count")
    assert [message for _, message in why(unknown, gpu="T4:..80GB", cpu="..8", memory="..1TB")] == [
        "the model is unknown",
        "the size is unknown",
        "the host's CPU count is unknown",
        "the host's memory is unknown",
    ]


def test_a_new_vendor_answers_to_its_name():
    new = host("a", cards(2, "X1", 16, vendor="acme"))
    assert offered(new, gpu="ACME:16GB:2") == offered(new, gpu="x1:2") == [("X1", 2, 2)]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"status": instance_pb2.INSTANCE_STATUS_UNREACHABLE}, "it is unreachable"),
        ({"status": instance_pb2.INSTANCE_STATUS_PENDING}, "it is not online yet"),
        ({"kubernetes": KubernetesNode(unschedulable_reason="cordoned")}, "it is not schedulable (cordoned)"),
    ],
)
def test_an_instance_that_takes_no_work_is_not_offered(state, message):
    assert why(host("a", cards(1), **state)) == [("unavailable", message)]


def test_whole_host_devices_go_together_or_not_at_all():
    chips = cards(4, "v5e", 16, vendor="google", whole_host_only=True)
    assert offered(host("a", chips), gpu="tpu") == [("v5e", 4, 4)]
    assert why(host("a", chips), gpu="2") == [("group", "they go in groups of 4")]
    assert offered(host("a", chips, busy=(3,))) == []
    wsl = cards(1, "RTX4090", 24, whole_host_only=True) + cards(1, "RTX3060", 12, whole_host_only=True)
    assert offered(host("a", wsl, busy=(1,))) == []


@pytest.mark.parametrize(
    ("blocks", "specs", "share"),
    [
        (None, {}, (1, 8, 64)),
        (1, {}, (8, 64, 512)),
        (4, {}, (2, 16, 128)),
        (4, {"gpu": "3.."}, (4, 32, 256)),
        (16, {}, (1, 8, 64)),
        (None, {"cpu": "20"}, (3, 24, 192)),
        (4, {"memory": "300GB"}, (6, 48, 384)),
    ],
)
def test_an_offer_has_its_share_of_the_host(blocks, specs, share):
    [offer] = ask(host("a", cards(8), blocks=blocks), **specs).offers
    assert (offer.gpu.count, offer.cpu_count, offer.memory_mib / 1024) == share


def test_slices_are_offered_in_place_of_their_card():
    slices = cards(4, gb=10, profile="1g.10gb", parent_id="split")
    display = cards(1, "780M", None, vendor="amd", integrated=True, allocatable=False)
    split = host("a", cards(1, id="split", allocatable=False) + slices + cards(1) + display)
    shown = [(each.gpu.profile, each.gpu.nominal_memory_gb, each.cpu_count) for each in ask(split).offers]
    assert shown == [("1g.10gb", 10, 8), ("", 80, 32)]
    assert offered(split, gpu="mig-1g.10gb") == [("H100", 1, 4)]
    assert offered(split, gpu="H100:80GB") == [("H100", 1, 1)]


def test_the_closest_come_first_and_like_instances_are_counted():
    others = [host(f"old-{gb}", cards(8, "T4", gb)) for gb in range(8, 16)]
    small = [host(f"small-{number}", cards(4)) for number in range(3)]
    reply = ask(*others, *small, host("tiny", cards(1)), host("used", cards(8), busy=(0,)), gpu="H100:80GB:8")
    assert [(each.instance, each.similar_instance_count) for each in reply.near_misses] == [
        ("used", 0),
        ("small-0", 2),
        ("tiny", 0),
        ("old-15", 0),
        ("old-14", 0),
    ]


@pytest.mark.parametrize(
    ("gpu", "hint"),
    [
        ("4090", "For the model, write RTX4090."),
        ("6000", "For the model, write A6000."),
        ("48", "For a size, write 48GB."),
        ("0", "asks for no accelerator"),
        ("RTXA6000", "Did you mean A6000?"),
        ("nvida", "Did you mean nvidia?"),
    ],
)
def test_hints(gpu, hint):
    [given] = ask(host("a", cards(1, "A6000", 48)), gpu=gpu).hints
    assert hint in given


def test_a_fleet_without_accelerators_says_so():
    assert ask(host("a", []), gpu="H100").hints == ["No instance has a supported accelerator."]


def test_a_count_is_not_taken_for_the_size_of_another_model():
    assert ask(host("a", cards(8) + cards(1, "T4", 16)), gpu="H100:16").hints == []
