from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_HEALTHY, HEALTH_STATUS_UNHEALTHY
from gpufleet_kubernetes import nodes, pods, quantities
from tests.support.kubernetes import GPU, container, gpu_node, node, pod
from tests.support.kubernetes_nodes import codes, gfd, kinds

GKE = "cloud.google.com/gke-"
NEURON = "aws.amazon.com/neuron"
AMD = "amd.com/gpu"


def claims(*requests):
    return [pods.Claim(f"pod-{number}", "node", each) for number, each in enumerate(requests)]


@pytest.mark.parametrize(
    ("labels", "resources", "expected"),
    [
        (gfd(product="NVIDIA-A100-SXM4-80GB"), {GPU: 2}, {"A100:80": 2}),
        (gfd(product="NVIDIA-GH200-480GB"), {GPU: 1}, {"GH200:?": 1}),
        (gfd(product="NVIDIA-L40S-12Q"), {GPU: 1}, {"L40S:12": 1}),
        (gfd(product="NVIDIA-Z900", memory=65536), {GPU: 1}, {"Z900:64": 1}),
        (gfd(product="Tesla-T4-SHARED", count=8, replicas=125), {GPU: "1k"}, {"T4:16": 8}),
        (gfd(product="Tesla-T4", count=3, replicas=4), {GPU: 1, f"{GPU}.shared": 8}, {"T4:16": 3}),
        (gfd(product="Tesla-T4", count=1, replicas=1), {GPU: 2}, {"T4:16": 1, "?:?": 1}),
        (gfd(product="A100-MIG-1g.5gb-SHARED", count=7, replicas=2), {GPU: 14}, {"A100:5 1g.5gb": 7}),
        (
            gfd(product="NVIDIA-H200", count=3, replicas=1),
            {GPU: 1, "nvidia.com/mig-3g.71gb": 4},
            {"H200:141": 3, "H200:71 3g.71gb": 4},
        ),
        ({}, {"nvidia.com/mig-1g.10gb.me": 1}, {"?:10 1g.10gb.me": 1}),
        ({f"{GKE}accelerator": "nvidia-tesla-a100"}, {GPU: 1}, {"A100:40": 1}),
        (
            {f"{GKE}accelerator": "nvidia-a100-80gb", f"{GKE}gpu-partition-size": "1g.10gb"},
            {GPU: 7},
            {"A100:10 1g.10gb": 7},
        ),
        (
            {"karpenter.k8s.aws/instance-gpu-name": "a10g", "karpenter.k8s.aws/instance-gpu-count": "1"},
            {GPU: 8},
            {"A10G:24": 1},
        ),
        ({"eks.amazonaws.com/instance-gpu-name": "l4"}, {GPU: 1}, {"L4:24": 1}),
        ({"gpu.nvidia.com/class": "A100_PCIE", "gpu.nvidia.com/vram": "40"}, {GPU: 1}, {"A100:40": 1}),
        ({"gpu.nvidia.com/class": "", "gpu.nvidia.com/count": ""}, {}, {}),
        ({"skypilot.co/accelerator": "h100"}, {GPU: 1}, {"H100:80": 1}),
        ({"skypilot.co/accelerator": "mi300x"}, {AMD: 1}, {"MI300X:192": 1}),
        ({f"{GKE}tpu-accelerator": "tpu-v5-lite-podslice"}, {"google.com/tpu": 4}, {"v5e:16": 4}),
        (
            {"node.kubernetes.io/instance-type": "trn1n.32xlarge"},
            {NEURON: 16, f"{NEURON}device": 16, f"{NEURON}core": 32},
            {"Trainium:32": 16},
        ),
        (
            {"node.kubernetes.io/instance-type": "inf2.xlarge"},
            {f"{NEURON}core": 2},
            {"Inferentia2:? NeuronCore": 2},
        ),
        (
            {"gpu.intel.com/product": "Flex_170", "gpu.intel.com/device.count": "2"},
            {"gpu.intel.com/i915": 20},
            {"Flex170:?": 2},
        ),
        ({f"{AMD}.device-id": "74a1", f"{AMD}.vram": "24G"}, {"amd.com/cpx_nps4": 8}, {"MI300X:24 CPX": 8}),
        (
            {f"{AMD}.device-id": "74a1", "amd.com/compute-memory-partition": "cpx_nps1"},
            {AMD: 8},
            {"MI300X:? CPX": 8},
        ),
        (
            {
                f"{AMD}.device-id.740f": "2",
                f"{AMD}.device-id.7448": "1",
                f"{AMD}.vram.48G": "1",
                f"{AMD}.vram.64G": "2",
            },
            {AMD: 3},
            {"MI210:64": 2, "W7900:48": 1},
        ),
        ({}, {"nvidia.com/hostdev": 8, "example.com/fpga": 1}, {}),
    ],
)
def test_dialects(labels, resources, expected):
    assert kinds(nodes.to_instance(node("node", labels, resources))) == expected


def test_a_product_label_alone_gives_the_size_as_sold_and_no_reported_figure():
    instance = nodes.to_instance(gpu_node())
    assert kinds(instance) == {"RTXPRO6000:96": 2}
    assert not instance.info.accelerators[0].HasField("memory_mib")
    assert not instance.HasField("gpu_driver")
    assert (instance.info.cpu_count, instance.info.memory_mib) == (16, 65536)


def test_amd_names_its_driver():
    instance = nodes.to_instance(node("node", {f"{AMD}.driver-version": "6.12.12"}, {AMD: 1}))
    assert (instance.gpu_driver.vendor, instance.gpu_driver.version) == ("amd", "6.12.12")


def test_missing_labels_are_named_and_the_gpus_stay_usable():
    instance = nodes.to_instance(node("node", {}, {GPU: "1"}))
    assert "model, memory or driver version" in instance.info.problems[0].message
    assert (instance.info.accelerators[0].allocatable, instance.health.status) == (
        True,
        HEALTH_STATUS_HEALTHY,
    )


@pytest.mark.parametrize(
    "labels", [gfd(product="Tesla-T4", count=2), {f"{GKE}accelerator": "nvidia-l4"}, gfd(present="true")]
)
def test_labels_without_the_resource_give_no_usable_gpu(labels):
    instance = nodes.to_instance(node("node", labels))
    assert not any(each.allocatable for each in instance.info.accelerators)
    assert (codes(instance)[0], instance.health.status) == ("gpu_resource_missing", HEALTH_STATUS_UNHEALTHY)


def test_unhealthy_gpus_are_present_and_not_allocatable():
    instance = nodes.to_instance(gpu_node(count=3, labels=gfd(count=4), allocatable={GPU: "2"}))
    assert [each.allocatable for each in instance.info.accelerators] == [True, True, False, False]
    assert [list(each.problem_codes) for each in instance.health.accelerators][1:3] == [[], ["gpu_unhealthy"]]


def test_malformed_numbers_are_named_and_the_rest_is_kept():
    instance = nodes.to_instance(
        node("node", gfd(product="Tesla-T4", memory="lots"), {GPU: "2", "cpu": "4K"})
    )
    assert kinds(instance) == {"T4:16": 2}
    assert "cpu='4K', nvidia.com/gpu.memory='lots'" in instance.info.problems[0].message


def test_a_huge_count_is_cut_short():
    instance = nodes.to_instance(gpu_node(count="1G"))
    assert (len(instance.info.accelerators), "too_many_accelerators" in codes(instance)) == (256, True)


@pytest.mark.parametrize(
    ("requested", "held"), [([], [0, 0]), ([1], [1, 0]), ([3, 2], [2, 1]), ([9, 1], [1, 1])]
)
def test_shares_fill_one_card_and_then_the_next(requested, held):
    shared = gpu_node(count=8, labels=gfd(replicas=4))
    instance = nodes.to_instance(shared, claims(*({GPU: each} for each in requested)))
    assert [len(each.holders) for each in instance.usage.accelerators] == held
    assert instance.kubernetes.resources[0].requested == sum(requested)


@pytest.mark.parametrize(
    ("labels", "resource"),
    [
        (gfd(product="Tesla-T4-SHARED"), GPU),
        (gfd(product="Tesla-T4"), f"{GPU}.shared"),
        (gfd(product="Tesla-T4", sharing_strategy="mps"), GPU),
        ({f"{GKE}accelerator": "nvidia-tesla-t4", f"{GKE}gpu-sharing-strategy": "time-sharing"}, GPU),
    ],
)
def test_shares_of_an_untold_number_of_cards_count_as_one_card(labels, resource):
    instance = nodes.to_instance(node("node", labels, {resource: 8}))
    assert (kinds(instance), instance.kubernetes.resources[0].replicas) == ({"T4:16": 1}, 8)
    assert instance.info.problems[0].message.startswith("No label tells the number or driver version")


def test_neuron_cores_hold_their_chips():
    chips = node("node", {}, {NEURON: 4, f"{NEURON}core": 8})
    instance = nodes.to_instance(chips, claims({f"{NEURON}core": 3}, {f"{NEURON}device": 1}))
    assert instance.kubernetes.resources[0].requested == 3


@pytest.mark.parametrize(
    ("apps", "inits", "overhead", "expected"),
    [
        ([1, 1], [], 0, 2),
        ([1, 1], [container(4)], 0, 4),
        ([1], [container(1, restartPolicy="Always"), container(2)], 0, 3),
        ([0], [container(2), container(1, restartPolicy="Always")], 0, 2),
        ([2], [container(1, restartPolicy="Always")], 1, 4),
    ],
)
def test_a_pod_requests_as_the_scheduler_counts(apps, inits, overhead, expected):
    counted = pod("job", "node", *map(container, apps), initContainers=inits, overhead={GPU: overhead})
    assert pods.claim_of(counted).requests == {GPU: expected}


@pytest.mark.parametrize(("phase", "holds"), [("Pending", True), ("Succeeded", False), ("Failed", False)])
def test_a_bound_pod_holds_until_it_has_finished(phase, holds):
    assert bool(pods.claim_of(pod("job", "node", container(1)) | {"status": {"phase": phase}})) == holds


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *{"1k": 1000, "1Ki": 1024, "1E": 10**18, "1E3": 1000, "1Ei": 2**60, "+.5Mi": 2**19, "5.": 5}.items(),
        *{"500m": Fraction(1, 2), "1e-3": Fraction(1, 1000), "1n": Fraction(1, 10**9)}.items(),
        *dict.fromkeys(["", "1K", "1ki", "Mi", "1 k", "1e", "1e3k", "1e999", "\u0663", "1_0", "."]).items(),
    ],
)
def test_quantities(text, value):
    assert quantities.parse(text) == value


@given(st.integers(0, 2**22 - 1))
def test_spellings_of_one_count_agree(number):
    spellings = (f"{number}", f"{number}000m", f"{number / 1000:.3f}k", f"{number}0e-1")
    assert {quantities.count(each) for each in spellings} == {number}


SCALARS = st.one_of(
    st.sampled_from(
        ["0", "1", "3", "8", "-1", "9" * 12, "1E", "true", "mps", "64G", "X-MIG-1g.5gb-SHARED", "\ud800"]
    ),
    st.text(max_size=8),
    st.integers(),
    st.floats(),
    st.none(),
    st.lists(st.none(), max_size=1),
)
LABELS = [
    *gfd(product=0, count=0, memory=0, replicas=0, sharing_strategy=0),
    *(f"{GKE}{key}" for key in ("accelerator", "gpu-partition-size", "tpu-accelerator", "accelerator-count")),
    *(f"{AMD}.{key}" for key in ("vram", "device-id", "device-id.74a1", "device-id.x", "product-name")),
    *("gpu.nvidia.com/vram", "karpenter.k8s.aws/instance-gpu-count", "skypilot.co/accelerator"),
]
RESOURCES = [
    GPU,
    f"{GPU}.shared",
    "nvidia.com/mig-1g.5gb",
    AMD,
    "amd.com/cpx_nps4",
    NEURON,
    f"{NEURON}core",
    "cpu",
]
AMOUNTS = st.dictionaries(st.sampled_from(RESOURCES), SCALARS)


@given(st.dictionaries(st.sampled_from(LABELS), SCALARS), AMOUNTS, AMOUNTS, AMOUNTS, SCALARS)
def test_any_node_gives_a_consistent_instance(labels, capacity, allocatable, requests, junk):
    odd = node("node", labels, capacity, allocatable, ready=junk, taints=junk, unschedulable=junk)
    claim = pods.claim_of(pod("job", "node", {"resources": {"requests": requests}}, junk))
    instance = nodes.to_instance(odd, [claim] if claim else [])
    ids = [each.id for each in instance.info.accelerators]
    assert len(ids) == len(set(ids))
    for resource in instance.kubernetes.resources:
        assert set(resource.accelerator_ids) <= set(ids)
        assert resource.allocatable <= resource.capacity
    assert nodes.to_instance(nodes.essentials(odd), [claim] if claim else []) == instance
