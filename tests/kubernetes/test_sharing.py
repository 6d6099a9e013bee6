"""Cards under HAMi and Volcano, shares that the labels do not tell, and cards for virtual machines."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_HEALTHY
from gpufleet_kubernetes import nodes, pods
from tests.support.kubernetes import GPU, container, node, pod
from tests.support.kubernetes_nodes import codes, faults, gfd, kinds, offered, read

HAMI, VOLCANO = "hami.io/node-nvidia-register", "volcano.sh/node-vgpu-register"
ALLOCATED, VGPU = "hami.io/vgpu-devices-allocated", "volcano.sh/vgpu-number"
T4 = gfd(product="Tesla-T4", count=2, replicas=1, sharing_strategy="none")
TWO_CARDS = "GPU-0,10,15360,100,NVIDIA-Tesla T4,0,true:GPU-1,10,15360,100,NVIDIA-Tesla T4,0,true:"
CARD = {"count": 10, "devmem": 15360, "devcore": 100, "type": "Tesla T4", "mode": "hami-core"}
VM = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.workload.config": "vm-passthrough"}
AMD_VM = {"amd.com/gpu.mode": "pf-passthrough", "amd.com/gpu.device-id": "74a1"}


def annotated(item, key, text):
    item["metadata"]["annotations"] = {key: text}
    return item


@pytest.mark.parametrize(
    ("key", "resource", "register"),
    [
        (HAMI, GPU, TWO_CARDS),
        ("4pd.io/node-nvidia-register", GPU, TWO_CARDS),
        (HAMI, "nvidia.com/vgpu", TWO_CARDS.replace("true", "true,0,hami-core")),
        (HAMI, GPU, TWO_CARDS.replace("15360", "30720")),
        (
            HAMI,
            GPU,
            json.dumps([CARD | {"id": f"GPU-{each}", "health": True} for each in range(2)], indent=1),
        ),
        (
            VOLCANO,
            VGPU,
            "GPU-0,10,1536,NVIDIA-Tesla T4,true,hami-core:GPU-1,10,1536,NVIDIA-Tesla T4,true,hami-core",
        ),
    ],
)
def test_a_register_tells_the_cards(key, resource, register):
    instance = read(annotated(node("n", {}, {resource: 20}), key, register))
    assert (kinds(instance), offered(instance), faults(instance)) == ({"T4:16": 2}, {"T4:16": 20}, [])
    assert [each.id for each in instance.info.accelerators] == ["GPU-0", "GPU-1"]


@pytest.mark.parametrize(
    "register",
    [
        TWO_CARDS.replace("true", "false", 1),
        json.dumps([CARD | {"id": "a"}, CARD | {"id": "b", "health": True}]),
    ],
)
def test_a_register_tells_which_card_is_unhealthy(register):
    instance = read(annotated(node("n", {}, {GPU: 20}), HAMI, register))
    assert [each.allocatable for each in instance.info.accelerators] == [False, True]
    assert (offered(instance), faults(instance)) == ({"T4:16": 10}, ["gpu_unhealthy"])


@pytest.mark.parametrize(
    ("labels", "capacity", "register", "cards"),
    [({}, 2, TWO_CARDS, 2), (T4 | gfd(replicas=5), 10, TWO_CARDS, 2), (T4, 20, "[{", 2), ({}, 20, "what", 1)],
)
def test_a_stale_or_unreadable_register_makes_no_cards_of_shares(labels, capacity, register, cards):
    instance = read(annotated(node("n", labels, {GPU: capacity}), HAMI, register))
    assert (len(instance.info.accelerators), sum(offered(instance).values())) == (cards, capacity)


@pytest.mark.parametrize(
    ("given_cards", "free"),
    [
        ("GPU-1,NVIDIA,2000,30:;", [10, 9]),
        ("GPU-0,NVIDIA,2000,0:GPU-1,NVIDIA,2000,0:;GPU-1,NVIDIA,100,0:;", [9, 8]),
        ("GPU-1,NVIDIA,15360,0:;", [10, 0]),
        ("GPU-1[0-1],NVIDIA,100,100:;", [10, 0]),
        ("", [9, 10]),
    ],
)
def test_a_pod_takes_shares_of_the_cards_that_it_was_given(given_cards, free):
    job = annotated(pod("job", "n", container(1)), ALLOCATED, given_cards)
    instance = read(annotated(node("n", {}, {GPU: 20}), HAMI, TWO_CARDS), job)
    assert (instance.kubernetes.resources[0].free, offered(instance)) == (free, {"T4:16": sum(free)})
    assert [bool(each.holders) for each in instance.usage.accelerators] == [each < 10 for each in free]


def test_pods_tell_their_cards_apart_where_the_node_has_no_register():
    given = "GPU-a,NVIDIA,100,100:GPU-b,NVIDIA,100,10:"
    job = annotated(pod("job", "n", container(2, VGPU)), "volcano.sh/vgpu-ids-new", given)
    assert offered(read(node("n", T4, {VGPU: 20}), job)) == {"T4:16": 9}


@pytest.mark.parametrize(("capacity", "allocatable"), [(0, 0), (2, 0), (2, 2)])
def test_volcano_and_a_device_plugin_hand_out_the_same_cards(capacity, allocatable):
    both = node("n", T4, {GPU: capacity, VGPU: 20}, {GPU: allocatable})
    instance = read(both, pod("shared", "n", container(3, VGPU)), pod("whole", "n", container(1)))
    assert (kinds(instance), offered(instance), faults(instance)) == ({"T4:16": 2}, {"T4:16": 7}, [])


@pytest.mark.parametrize(
    ("capacity", "expected"), [(8, {"T4:16": 2}), (4, {"T4:16": 2, "?:?": 2}), (7, {"T4:16": 2, "?:?": 5})]
)
def test_more_than_the_labels_count_is_noted(capacity, expected):
    instance = read(node("n", T4, {GPU: capacity}))
    assert (kinds(instance), faults(instance)) == (expected, ["gpu_count_mismatch"])
    assert instance.health.status == HEALTH_STATUS_HEALTHY


def test_another_schedulers_resource_is_named_and_is_no_fault():
    instance = read(node("n", T4, {"aliyun.com/gpu-mem": 30}))
    assert (faults(instance), instance.health.status) == (["gpu_resource_unread"], HEALTH_STATUS_HEALTHY)


@pytest.mark.parametrize(
    ("labels", "resources", "expected"),
    [
        (VM, {"nvidia.com/GH100_H100_SXM5_80GB": 8, "nvidia.com/GH100_H100_NVSWITCH": 4}, {"H100:80": 8}),
        ({}, {"nvidia.com/TU104GL_TESLA_T4": 1, "nvidia.com/TU104_HD_AUDIO_CONTROLLER": 1}, {"T4:16": 1}),
        (VM | {"nvidia.com/gpu.workload.config": "vm-vgpu"}, {"nvidia.com/NVIDIA_A10-12Q": 2}, {"A10:12": 2}),
        (VM, {"nvidia.com/pgpu": 1}, {"?:?": 1}),
        (VM | T4, {GPU: 2}, {"T4:16": 2}),
        (VM, {}, {}),
        (AMD_VM, {"amd.com/gpu_pf": 2}, {"MI300X:192": 2}),
        (AMD_VM, {"amd.com/gpu": 2}, {"MI300X:192": 2}),
        ({}, {"amd.com/gpu_vf": 2}, {"?:?": 2}),
    ],
)
def test_cards_for_virtual_machines_are_healthy_and_not_offered(labels, resources, expected):
    instance = read(node("n", labels, resources, {GPU: 0}))
    assert (kinds(instance), offered(instance), codes(instance)) == (expected, {}, ["gpu_kept_for_vms"])
    assert instance.health.status == HEALTH_STATUS_HEALTHY


def test_cards_for_pods_are_offered_beside_those_for_virtual_machines():
    instance = read(node("n", VM | T4, {GPU: 2, "nvidia.com/TU104GL_TESLA_T4": 1}))
    assert (kinds(instance), offered(instance)) == ({"T4:16": 3}, {"T4:16": 2})


PARTS = st.sampled_from(
    ["GPU-0", "GPU-1", "0", "2", "10", "-1", "9" * 30, "true", "Tesla T4", "", "\ud800", "["]
)
COLON_FORM = st.lists(st.lists(PARTS, max_size=8).map(",".join), max_size=3).map(":".join)
VALUES = PARTS | st.integers(-1, 20) | st.booleans() | st.none() | st.floats()
JSON_FORM = st.lists(
    VALUES | st.fixed_dictionaries(dict.fromkeys(["id", "health", *CARD], VALUES)), max_size=3
)


@given(COLON_FORM | JSON_FORM.map(json.dumps) | st.just(TWO_CARDS), COLON_FORM, st.integers(1, 40))
def test_any_annotations_promise_no_more_than_the_node_has(register, given_cards, capacity):
    odd = annotated(node("n", {}, {GPU: capacity}), HAMI, register)
    claims = [pods.claim_of(annotated(pod("job", "n", container(1)), ALLOCATED, given_cards))]
    instance = nodes.to_instance(odd, claims)
    assert sum(offered(instance).values()) < capacity
    assert nodes.to_instance(nodes.essentials(odd), claims) == instance
