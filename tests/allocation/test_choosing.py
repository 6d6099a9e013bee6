import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_DEGRADED
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_offers import search, topology
from gpufleet_offers.choosing import choose
from gpufleet_offers.spec import parse_demand
from gpufleet_rpc import errors
from tests.support.allocations import host
from tests.support.hosts import detect
from tests.support.needs import corpus_file
from tests.support.nvidia_smi import serve


def numbers(instance, spec="", ids=(), every=False, **options):
    request = GpuRequest(spec=spec, accelerator_ids=ids, all=every)
    return [each.index for each in choose(instance, request, **options)]


@pytest.mark.parametrize(
    ("size", "busy", "spec", "expected"),
    [
        (8, (), "4", [0, 1, 2, 3]),
        (8, (0,), "4", [4, 5, 6, 7]),
        (8, (5,), "1", [4]),
        (8, (0, 4, 5), "2", [6, 7]),
        (8, (0, 1, 4), "3", [5, 6, 7]),
        (16, (1, 6, 15), "4", [8, 9, 10, 11]),
        (16, (9,), "3", [8, 10, 11]),
        (16, (1,), "8", [4, 5, 6, 7, 8, 9, 10, 11]),
    ],
)
def test_it_takes_the_best_joined_and_keeps_whole_groups_free(size, busy, spec, expected):
    assert numbers(host(["H100"] * size, islands=4, busy=busy), spec) == expected


@given(
    busy=st.sets(st.integers(0, 15), max_size=10), islands=st.sampled_from([2, 4, 8]), count=st.integers(1, 6)
)
def test_no_set_is_better_joined_than_the_one_chosen(busy, islands, count):
    def pairs_on_nvlink(chosen):
        return sum(one // islands == other // islands for one, other in itertools.combinations(chosen, 2))

    idle = set(range(16)) - busy
    chosen = numbers(host(["H100"] * 16, islands=islands, busy=busy), str(count))
    assert (len(set(chosen)), set(chosen) <= idle) == (count, True)
    assert pairs_on_nvlink(chosen) == max(map(pairs_on_nvlink, itertools.combinations(idle, count)))


def test_four_of_a_real_cube_mesh_are_all_on_nvlink(tree):
    rows = "\n".join(f"{n}, GPU-{n:08}-0000-0000-0000-000000000000, Tesla V100-SXM2-16GB" for n in range(8))
    matrix = corpus_file("nvidia/smi/topo/dgx1-cube-mesh-mlx.txt").read_text()
    serve(tree, query=f"index, uuid, name\n{rows}", topo=matrix)
    info = detect(tree).info
    ids = [each.id for each in choose(Instance(info=info), GpuRequest(spec="4"))]
    scores = topology.link_scores(ids, info.links)
    assert all(scores[one][other] >= topology.FAST_LINK for one, other in itertools.combinations(range(4), 2))


def test_models_are_mixed_only_by_id():
    mixed = host(["RTX4090", "RTX3090", "RTX3090"])
    assert (numbers(mixed, "2"), numbers(mixed, ids=["g0", "1", "g1"])) == ([1, 2], [0, 1])
    with pytest.raises(errors.ResourceExhaustedError, match="3 of one model"):
        numbers(mixed, "3")


def test_a_refusal_says_who_holds_what():
    instance = host(["H100"] * 4, busy=(0, 1))
    instance.info.accelerators[2].allocatable = False
    instance.usage.accelerators.add(accelerator_id="g3", cordon_reason="fan")
    with pytest.raises(errors.ResourceExhaustedError) as refusal:
        numbers(instance, "1")
    assert str(refusal.value) == (
        "a has 0 idle of 4, and this needs 1: "
        "2 held by allocation alloc-1 (ada), 1 unhealthy, 1 cordoned (fan)."
    )


@pytest.mark.parametrize(
    ("error", "request_fields"),
    [
        (errors.NotFoundError, {"ids": ["g9"]}),
        (errors.NotFoundError, {"ids": [""]}),
        (errors.ResourceExhaustedError, {"ids": ["g0", "g1"]}),
        (errors.ResourceExhaustedError, {"every": True}),
        (errors.ResourceExhaustedError, {"spec": "A100"}),
        (errors.FailedPreconditionError, {"ids": ["g1"], "spec": "A100"}),
        (errors.InvalidArgumentError, {"ids": ["g1"], "every": True}),
        (errors.InvalidArgumentError, {"spec": "H100::2"}),
    ],
)
def test_it_is_all_or_nothing(error, request_fields):
    with pytest.raises(error):
        numbers(host(["H100"] * 2, busy=(0,)), **request_fields)


def test_blocks_and_whole_hosts_go_in_their_groups():
    halves, tpu = host(["H100"] * 8, islands=4, blocks=2), host(["v5e"] * 4, whole_host_only=True)
    assert (numbers(halves, "1.."), numbers(tpu, "1..")) == ([0, 1, 2, 3], [0, 1, 2, 3])
    for instance, fields in itertools.product((halves, tpu), ({"spec": "1"}, {"ids": ["g0"]})):
        with pytest.raises(errors.FailedPreconditionError, match="groups of 4"):
            numbers(instance, **fields)


def test_a_wsl_hosts_gpus_go_to_one_holder_even_if_they_differ():
    assert numbers(host(["RTX4090", "RTX3090"], whole_host_only=True), "RTX4090") == [0, 1]
    with pytest.raises(errors.ResourceExhaustedError, match="held by"):
        numbers(host(["RTX4090", "RTX3090"], whole_host_only=True, busy=(1,)), "RTX4090")


def test_a_project_keeps_what_it_has():
    instance = host(["H100"] * 8, islands=4, busy=(5, 6))
    assert numbers(instance, "1", own={"g5", "g6"}, taken={"g5"}) == [6]
    assert numbers(instance, "4", own={"g5", "g6"}) == [4, 5, 6, 7]
    assert numbers(instance, every=True, own={"g5", "g6"}, taken={"g0"}) == [1, 2, 3, 4, 5, 6, 7]


def test_preferred_ones_come_after_its_own_and_only_if_idle_and_fit():
    instance = host(["H100"] * 4 + ["L4"] * 2, islands=2, busy=(0,))
    assert numbers(instance, "2", preferred={"g1", "g3"}) == [1, 3]
    assert numbers(instance, "2", preferred={"g1", "g4", "g5"}) == [4, 5]
    assert numbers(instance, "2", preferred={"g0", "g5"}) == [4, 5]
    assert numbers(instance, "H100:2", preferred={"g0", "g4", "g5"}) == [2, 3]
    assert numbers(instance, "1", own={"g0"}, preferred={"g5"}) == [0]
    assert numbers(instance, "2", own={"g0"}, preferred={"g3"}) == [0, 3]


@given(
    models=st.lists(st.sampled_from(["H100", "L4"]), min_size=8, max_size=8),
    others=st.sets(st.integers(0, 7), max_size=3),
    spec=st.sampled_from(["1", "2", "2..", "1..3"]),
)
def test_what_was_planned_around_other_requests_is_taken_exactly(models, others, spec):
    planned = numbers(host(models, islands=4, busy=others), spec)
    assert numbers(host(models, islands=4), spec, preferred={f"g{index}" for index in planned}) == planned


@given(
    models=st.lists(st.sampled_from(["H100", "L4"]), min_size=1, max_size=8),
    busy=st.sets(st.integers(0, 7)),
    blocks=st.sampled_from([None, 1, 2, 4]),
    spec=st.sampled_from(["1", "2", "2..", "H100", "L4:1..3", "4"]),
)
def test_what_is_offered_can_be_had_and_nothing_else(models, busy, blocks, spec):
    instance = host(models, busy=[each for each in busy if each < len(models)], blocks=blocks)
    offered = {
        (each.gpu.name, each.gpu.count)
        for each in search.all_offers([instance], parse_demand(gpu=spec)).offers
    }
    try:
        chosen = choose(instance, GpuRequest(spec=spec))
    except errors.GpufleetError:
        assert not offered
    else:
        assert (chosen[0].name, len(chosen)) in offered


def test_a_node_names_the_card_of_that_minor_number():
    instance = host(["H100"] * 3)
    for each, minor in zip(instance.info.accelerators, (1, 0), strict=False):
        each.device_nodes.append(f"/dev/nvidia{minor}")
    assert [numbers(instance, ids=[f"/dev/nvidia{minor}"]) for minor in range(3)] == [[1], [0], [2]]


@pytest.mark.parametrize(
    ("models", "spec", "expected"),
    [
        (["H100"] * 4, "2", [1, 3]),
        (["H100"] * 4, "3", [1, 2, 3]),
        (["H100"] * 4, "4", [0, 1, 2, 3]),
        (["T4", "H100", "T4", "H100"], "1", [1]),
    ],
)
def test_soundness_comes_before_links_and_a_gpu_that_has_failed_is_last(models, spec, expected):
    instance = host(models, islands=2)
    instance.health.accelerators.add(accelerator_id="g0").faults.add(code="xid_hardware")
    instance.health.accelerators.add(accelerator_id="g2", status=HEALTH_STATUS_DEGRADED)
    notes = [note for offer in search.all_offers([instance], parse_demand()).offers for note in offer.notes]
    assert notes == ["1 degraded", "1 failed lately"]
    assert numbers(instance, spec) == expected
