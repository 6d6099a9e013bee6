import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.kubernetes import GPU, container, device, node, pod, resource_claim, resource_slice
from tests.support.kubernetes_nodes import faults, gfd, kinds, offered, read

H100 = gfd(product="NVIDIA-H100-80GB-HBM3", count=4, memory=81559, replicas=1)
FOUR = resource_slice("four", "n", *(device(f"gpu-{number}") for number in range(4)))


def mig(name, profile, memory, **options):
    return device(name, memory, type="mig", profile=profile, **options)


def drawing(*positions):
    counters = {f"memory-slice-{each}": {"value": "1"} for each in positions}
    return {"consumesCounters": [{"counterSet": "gpu-0-counter-set", "counters": counters}]}


def test_a_slice_alone_tells_the_model_and_the_driver():
    gpu = device(
        "gpu-0", driverVersion="570.172.8", cudaDriverVersion="12.8.0", cudaComputeCapability="9.0.0"
    )
    instance = read(node("n"), resource_slice("s", "n", gpu))
    assert (offered(instance), list(instance.info.problems)) == ({"H100:80": 1}, [])
    assert (instance.gpu_driver.version, instance.gpu_driver.cuda_version) == ("570.172.08", "12.8")
    assert instance.info.accelerators[0].compute_capability == "9.0"


@pytest.mark.parametrize(
    ("driver", "gpu", "expected"),
    [
        (
            "gpu.amd.com",
            device(
                "g",
                "192Gi",
                type="amdgpu",
                productName="AMD_Instinct_MI300X_OAM",
                partitionProfile="spx_nps1",
            ),
            {"MI300X:192": 1},
        ),
        (
            "gpu.amd.com",
            device(
                "g",
                "24Gi",
                type="amdgpu-partition",
                productName="",
                deviceID="0x74a1",
                partitionProfile="cpx_nps4",
            ),
            {"MI300X:24 CPX": 1},
        ),
        ("gpu.intel.com", device("g", "16288Mi", productName="", model="Flex 170"), {"Flex170:16": 1}),
        ("gpu.intel.com", device("g", "0", productName="", model="Unknown"), {"?:?": 1}),
        ("gaudi.intel.com", device("g", "0", productName="", model="Gaudi2"), {"Gaudi2:96": 1}),
        ("gpu.nvidia.com", device("imex-channel-0", type="imex-channel"), {}),
        ("compute-domain.nvidia.com", device("channel-0", type="channel"), {}),
        ("dra.net", device("eth1"), {}),
    ],
)
def test_drivers(driver, gpu, expected):
    instance = read(node("n"), resource_slice("s", "n", gpu, driver=driver))
    assert (offered(instance), faults(instance)) == (expected, [])


@pytest.mark.parametrize(
    ("claim", "idle"),
    [
        (resource_claim("job", "n", "gpu-1", "gpu-3"), 2),
        (resource_claim("monitor", "n", "gpu-1", adminAccess=True), 4),
        (resource_claim("elsewhere", "other", "gpu-1"), 4),
        (resource_claim("network", "n", "gpu-1", driver="dra.net"), 4),
        (resource_claim("pending", "n") | {"status": {}}, 4),
    ],
)
def test_what_a_claim_holds(claim, idle):
    assert offered(read(node("n"), FOUR, claim)) == {"H100:80": idle}


def test_use_is_unknown_if_the_file_lacks_the_claims_that_its_pods_name():
    plain, claiming = pod("web", "n"), pod("job", "n", resourceClaims=[{"name": "gpu"}])
    known = [
        read(node("n"), FOUR, each).kubernetes.resources[0].HasField("requested")
        for each in (plain, claiming)
    ]
    assert known == [True, False]
    assert faults(read(node("n"), FOUR, claiming)) == ["claims_unreadable"]


def test_only_the_newest_generation_of_a_pool_counts():
    newer = [resource_slice(name, "n", device(name), generation=2) for name in ("gpu-0", "gpu-1")]
    assert offered(read(node("n"), newer[0], FOUR, newer[1])) == {"H100:80": 2}


def test_a_card_that_the_labels_count_and_the_slice_lacks_is_unhealthy():
    instance = read(node("n", H100 | gfd(count=5)), FOUR)
    assert (kinds(instance), offered(instance), faults(instance)) == (
        {"H100:80": 5},
        {"H100:80": 4},
        ["gpu_unhealthy"],
    )


def test_a_tainted_or_unhealthy_device_is_out_and_takes_no_other_with_it():
    def tainted(name, effect):
        return device(
            name, fields={"taints": [{"key": "gpu.nvidia.com/xid", "value": "79", "effect": effect}]}
        )

    devices = [tainted("a", "NoSchedule"), tainted("b", "None"), device("c", health="Unhealthy")]
    instance = read(
        node("n"), resource_slice("s", "n", *devices), resource_claim("job", "n", "a"), pod("job", "n")
    )
    assert [each.allocatable for each in instance.info.accelerators] == [False, True, False]
    assert (offered(instance), faults(instance)) == ({"H100:80": 1}, ["gpu_unhealthy", "gpu_tainted"])


@pytest.mark.parametrize(
    ("capacity", "allocatable", "idle", "expected"),
    [(4, 4, 2, []), (4, 3, 1, ["gpu_unhealthy"]), (4, 0, 2, []), (0, 0, 2, [])],
)
def test_a_device_plugin_beside_dra_adds_its_pods_and_no_cards(capacity, allocatable, idle, expected):
    both = node("n", H100, {GPU: capacity}, {GPU: allocatable})
    converted = {"status": {"extendedResourceClaimStatus": {"requestMappings": [{"resourceName": GPU}]}}}
    pods = [pod("classic", "n", container(1)), pod("converted", "n", container(1)) | converted]
    instance = read(both, FOUR, resource_claim("converted", "n", "gpu-3"), *pods)
    assert (kinds(instance), offered(instance), faults(instance)) == (
        {"H100:80": 4},
        {"H100:80": idle},
        expected,
    )


def test_a_plugin_and_a_driver_may_each_have_their_own_cards():
    instance = read(node("n", H100 | gfd(count=6), {GPU: 2}), FOUR, pod("job", "n", container(1)))
    assert (offered(instance), faults(instance)) == ({"H100:80": 5}, [])


def test_an_intel_gpu_under_dra_hides_no_gaudi():
    display = resource_slice(
        "s", "n", device("g", "0", productName="", model="Flex 170"), driver="gpu.intel.com"
    )
    assert offered(read(node("n", {}, {"habana.ai/gaudi": 8}), display)) == {"Flex170:?": 1, "?:?": 8}


@pytest.mark.parametrize("labels", [{}, H100 | gfd(count=2)])
def test_mig_slices_belong_to_their_card(labels):
    slices = [mig(f"gpu-1-mig-{number}", "3g.40gb", "40192Mi", parentUUID="GPU-1") for number in range(2)]
    instance = read(node("n", labels), resource_slice("s", "n", device("gpu-0"), *slices))
    assert (offered(instance), faults(instance)) == ({"H100:80": 1, "H100:40 3g.40gb": 2}, [])
    assert kinds(instance) == {"H100:80": 2, "H100:40 3g.40gb": 2}
    assert {each.parent_id for each in instance.info.accelerators if each.profile} == {"gpu.nvidia.com/GPU-1"}


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        ([], {"H100:80": 1}),
        (["whole"], {}),
        (["small-0"], {"H100:20 1g.20gb": 1, "H100:40 3g.40gb": 1}),
        (["half-0", "half-2"], {}),
    ],
)
def test_overlapping_devices_are_offered_once(held, expected):
    devices = [
        *(mig(f"small-{each}", "1g.20gb", "20096Mi", fields=drawing(each)) for each in range(4)),
        *(mig(f"half-{each}", "3g.40gb", "40192Mi", fields=drawing(each, each + 1)) for each in (0, 2)),
        device("whole", fields=drawing(0, 1, 2, 3)),
    ]
    instance = read(
        node("n", H100 | gfd(count=1)), resource_slice("s", "n", *devices), resource_claim("job", "n", *held)
    )
    assert (offered(instance), faults(instance)) == (expected, [])
    assert [each.id for each in instance.info.accelerators if not each.profile] == ["gpu.nvidia.com/whole"]


def test_counters_may_be_declared_in_another_slice():
    def memory(amount):
        return {"counters": {"memory": {"value": amount}}}

    uses = {"consumesCounters": [{"counterSet": "card"} | memory("20Gi")]}
    devices = resource_slice("s", "n", *(mig(name, "1g.20gb", "20Gi", fields=uses) for name in "abc"))
    counters = resource_slice("c", "n", sharedCounters=[{"name": "card"} | memory("40Gi")])
    assert offered(read(node("n"), devices, counters)) == {"H100:20 1g.20gb": 2}


@pytest.mark.parametrize(("held", "expected"), [([], {"H100:80": 1}), (["gpu-vfio-0"], {})])
def test_a_card_that_is_also_published_for_virtual_machines_is_one_card(held, expected):
    address = {"resource.kubernetes.io/pciBusID": "0000:3b:00.0"}
    vfio = device("gpu-vfio-0", type="vfio", productName="GH100 [H100 SXM5 80GB]", **address)
    instance = read(
        node("n"),
        resource_slice("s", "n", vfio, device("gpu-0", **address)),
        resource_claim("vm", "n", *held),
    )
    assert (kinds(instance), offered(instance)) == ({"H100:80": 1}, expected)


WORDS = st.sampled_from(["a", "b", "", "mig", "gpu", "vfio", "1g.5gb", "cpx_nps4", "1", "9" * 300, "-1Gi"])
JUNK = st.one_of(WORDS, st.none(), st.integers(), st.lists(WORDS, max_size=1))
KEYS = (
    "type",
    "profile",
    "partitionProfile",
    "parentUUID",
    "pciBusID",
    "productName",
    "driverVersion",
    "deviceID",
)
DEVICES = st.fixed_dictionaries(
    {"name": WORDS},
    optional={
        "attributes": JUNK
        | st.dictionaries(st.sampled_from(KEYS), JUNK | st.fixed_dictionaries({"string": JUNK})),
        "capacity": st.fixed_dictionaries({"memory": st.fixed_dictionaries({"value": JUNK})}),
        "consumesCounters": JUNK
        | st.lists(st.integers(0, 2)).map(lambda each: drawing(*each)["consumesCounters"]),
        "taints": JUNK,
        "basic": JUNK,
    },
)


@given(
    st.lists(DEVICES, max_size=4),
    st.sampled_from(["gpu.nvidia.com", "gpu.amd.com"]),
    JUNK,
    JUNK,
    st.integers(0, 3),
)
def test_any_slice_gives_a_consistent_instance(devices, driver, generation, held, plugin):
    instance = read(
        node("n", {}, {GPU: plugin}),
        resource_slice("s", "n", *devices, driver=driver, generation=generation),
        resource_claim("job", "n", held, driver=driver),
    )
    ids = [each.id for each in instance.info.accelerators]
    assert len(ids) == len(set(ids))
    assert {each for resource in instance.kubernetes.resources for each in resource.accelerator_ids} <= set(
        ids
    )
    assert sum(offered(instance).values()) <= len(devices) + plugin
