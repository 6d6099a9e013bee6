"""Hosts that were written after public bug reports, each with its model-labelled right result."""

import pytest

from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_DEGRADED, HEALTH_STATUS_HEALTHY
from tests.support.captures import assert_replays
from tests.support.hosts import detect, found, unpack
from tests.support.services import refused
from tests.support.shims import Shim, get
from tests.support.vendor_tools import pids

# The problems, the accelerators that cannot be had, and words of the last problem.
CASES = {
    "amd-resume-failed": ([("gpu_needs_reset", 0)], [0], "0000:03:00.0 is down, because its resume failed"),
    "ascend": ([("accelerator_unsupported", 0), ("accelerator_unsupported", 1)], [0, 1], "19e5:d802"),
    "cc-not-ready": ([("confidential_gpu_not_ready", 0)], [0], "nvidia-smi conf-compute -srs 1"),
    "cosmic-desktop": ([], [], ""),
    "dgx-display": ([], [], ""),
    "fabric-route-unhealthy": ([("fabric_unhealthy", 2)], [], "a route is unhealthy"),
    "memory-held-no-process": ([], [], ""),
    "needs-open-module": ([("open_module_required", 0)], [0], "Install the open module"),
    "nvlink-inactive": ([("nvlink_down", gpu) for gpu in (0, 1, 3)], [], "2 of 6 NVLinks down"),
    "operator-driver-lib64": ([], [], ""),
    "pcie-downtrained": ([("pcie_link_narrow", 0)], [], "x8, and should have x16"),
    "power-brake": ([("power_brake", 0), ("power_brake", 1)], [], "hardware power brake"),
    "rminit-one-of-four": ([("gpu_init_failed", 2)], [2], "0000:38:00.0 is on the bus"),
    "stale-cdi-spec": ([("cdi_spec_stale", None)], [], "nvidia-ctk cdi generate"),
    "vgpu-unlicensed": ([("vgpu_unlicensed", 0)], [0], "nvidia-gridd"),
}


def load(tree, name):
    unpack(tree, f"../cases/hosts/{name}.json")
    return tree


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_its_right_result_and_so_does_its_capture(tree, tmp_path, name):
    problems, unusable, words = CASES[name]
    snapshot = detect(load(tree, name))
    assert found(snapshot) == problems
    assert [n for n, each in enumerate(snapshot.info.accelerators) if not each.allocatable] == unusable
    assert all(words in f"{each.message} {each.fix}" for each in snapshot.info.problems[-1:])
    assert_replays(tree, tmp_path)


def test_a_desktop_leaves_its_gpu_idle(tree):
    assert pids(detect(load(tree, "cosmic-desktop"))) == [[]]


def test_the_operators_driver_is_read_in_full(tree):
    snapshot = detect(load(tree, "operator-driver-lib64"))
    assert [(each.name, each.memory_mib) for each in snapshot.info.accelerators] == [("L40S", 46068)] * 2
    assert snapshot.health.status == HEALTH_STATUS_HEALTHY


async def ids_on(shim):
    return [each.id for each in (await get(shim.running)).info.accelerators]


async def test_braked_gpus_go_out_last(services, tree):
    assert detect(load(tree, "power-brake")).health.status == HEALTH_STATUS_DEGRADED
    shim = await Shim(services, tree).restart()
    ids = await ids_on(shim)
    assert (await shim.allocate("sound", "2")).accelerator_ids == ids[2:]
    assert (await shim.allocate("the-rest", "2")).accelerator_ids == ids[:2]


async def test_a_gpu_whose_memory_is_held_is_not_handed_out(services, tree):
    shim = await Shim(services, load(tree, "memory-held-no-process")).restart()
    ids = await ids_on(shim)
    [held] = (await get(shim.running)).info.problems
    assert (held.code, held.accelerator_id, "fuser -v /dev/nvidia0" in held.fix) == (
        "memory_held",
        ids[0],
        True,
    )
    assert (await shim.allocate("first", "1")).accelerator_ids == ids[1:]
    async with refused("RESOURCE_EXHAUSTED"):
        await shim.allocate("second", "1")


async def test_a_display_card_goes_only_to_who_names_it(services, tree):
    shim = await Shim(services, load(tree, "dgx-display")).restart()
    ids = await ids_on(shim)
    display = ids.pop(3)
    assert {(await shim.allocate(f"one-{n}", "1")).accelerator_ids[0] for n in range(4)} == set(ids)
    async with refused("RESOURCE_EXHAUSTED"):
        await shim.allocate("fifth", "1")
    assert (await shim.allocate("named", ids=[display])).accelerator_ids == [display]
