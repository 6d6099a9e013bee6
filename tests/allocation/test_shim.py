"""The shim as the authority, asked on its own socket."""

import shutil

import pytest
from google.protobuf.duration_pb2 import Duration

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_shim.devices import keys
from gpufleet_sim.amd import add_amd
from gpufleet_sim.gaudi import add_gaudi
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tenstorrent import add_tenstorrent
from tests.support.services import refused
from tests.support.shims import Shim, get
from tests.support.waiting import eventually

pytestmark = pytest.mark.shim_only


@pytest.fixture
async def shim(services, tree):
    tree.add_host("a")
    add_nvidia(tree, count=2)
    return await Shim(services, tree).restart()


async def test_only_idle_gpus_are_handed_out(services, tree):
    tree.add_host("a")
    add_nvidia(tree, count=5, lost=(0,), busy=(1,))
    shim = await Shim(services, tree).restart()
    await shim.cordon("2", reason="fan")
    await shim.allocate("first", ids=["3"], owner="ada")
    assert await shim.states() == ["unhealthy", "foreign", "cordoned", "busy", "idle"]
    async with refused("RESOURCE_EXHAUSTED", "held by allocation first (ada)"):
        await shim.allocate("second", "2")
    assert (await shim.allocate("third", "1")).accelerator_ids == [
        (await shim.usage()).accelerators[4].accelerator_id
    ]


async def test_an_id_gets_one_answer_for_good(shim):
    made = await shim.allocate("made", "2")
    async with refused("RESOURCE_EXHAUSTED"):
        await shim.allocate("refused", "1")
    await shim.release("overtaken")
    await shim.restart()
    assert await shim.allocate("made", "2") == made
    for _repeat in range(2):
        await shim.release("made")
    made.ended = True
    del made.variables[:]
    assert await shim.allocate("made", "2") == made
    for name, code in (("refused", "RESOURCE_EXHAUSTED"), ("overtaken", "FAILED_PRECONDITION")):
        async with refused(code):
            await shim.allocate(name, "1")
    assert await shim.states() == ["idle", "idle"]


async def test_an_allocation_expires_even_across_a_restart(shim):
    await shim.allocate("short", "1", lifetime=Duration(nanos=500_000_000))
    await shim.allocate("long", "1", lifetime=Duration(seconds=3600))
    await shim.restart()

    async def only_the_long_one():
        return [each.id for each in (await shim.usage()).allocations] == ["long"]

    await eventually(only_the_long_one)


async def test_a_cordon_lasts_and_a_retry_does_not_undo_a_later_change(shim):
    await shim.allocate("kept", "1")
    await shim.cordon(reason="moving racks", request_id="r1")
    await shim.restart()
    assert await shim.states() == ["busy", "cordoned"]
    async with refused("RESOURCE_EXHAUSTED", "moving racks"):
        await shim.allocate("new", "1")
    await shim.cordon(cordoned=False)
    await shim.cordon(reason="moving racks", request_id="r1")
    assert await shim.states() == ["busy", "idle"]


async def test_holds_and_cordons_follow_the_hardware_when_render_nodes_are_renumbered(services, tree):
    add_amd(tree, count=3, tool=False)
    shim = await Shim(services, tree).restart()
    before = await shim.allocate("mine", ids=["/dev/dri/renderD128"])
    await shim.cordon("1")
    for properties in tree.root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        lines = [line.split() for line in properties.read_text().splitlines()]
        shifted = ((key, int(value) + 8 * (key == "drm_render_minor")) for key, value in lines)
        properties.write_text("\n".join(f"{key} {value}" for key, value in shifted))
    for node in sorted(tree.root.glob("sys/devices/**/drm/renderD*")):
        node.rename(node.with_name(f"renderD{int(node.name[7:]) + 8}"))
    [after] = (await (await shim.restart()).usage()).allocations
    assert (after.accelerator_ids, after.variables) == (["/dev/dri/renderD136"], before.variables)
    assert await shim.states() == ["busy", "cordoned", "idle"]


async def test_a_held_card_that_is_split_anew_stays_held(shim):
    await shim.allocate("whole", ids=["0"])
    add_nvidia(shim.tree, count=2, mig=True)
    await shim.restart()
    accelerators = (await get(shim.running)).info.accelerators
    parents = (each.parent_id for each in accelerators)
    states = {(parent, state) for parent, state in zip(parents, await shim.states(), strict=True) if parent}
    first, second = (each.id for each in accelerators if not each.parent_id)
    assert states == {(first, "busy"), (second, "idle")}


def test_a_key_without_a_hardware_id_goes_by_address_and_partition():
    def part(node, partition):
        return Accelerator(id=f"/dev/dri/renderD{node}", pci_address="0000:05:00.0", partition=partition)

    assert keys.find(keys.key_of(part(129, 1)), [part(129, 0), part(130, 1)]) == part(130, 1)


@pytest.mark.parametrize(
    ("add", "name", "pattern"),
    [
        (add_nvidia, "CUDA_VISIBLE_DEVICES", "GPU-"),
        (add_amd, "ROCR_VISIBLE_DEVICES", "GPU-"),
        (add_tenstorrent, "TT_VISIBLE_DEVICES", "0,1"),
        (add_gaudi, "HABANA_VISIBLE_MODULES", "1,0"),
    ],
)
async def test_each_vendor_gets_its_variable(services, tree, add, name, pattern):
    add(tree, count=2)
    variable = (await (await Shim(services, tree).restart()).allocate("both", "2")).variables[0]
    assert (variable.name, variable.value.startswith(pattern), variable.value.count(",")) == (name, True, 1)


async def test_what_cannot_be_saved_is_not_allocated(shim):
    (shim.running.state_dir / "holds.json.new").mkdir()
    async with refused("FAILED_PRECONDITION", "cannot save"):
        await shim.allocate("a", "1")
    assert await shim.states() == ["idle", "idle"]


async def test_a_damaged_book_is_kept_and_nothing_is_handed_out(shim, tmp_path):
    await shim.allocate("a", "1")
    book = shim.running.state_dir / "holds.json"
    shutil.copy(book, tmp_path / "backup")
    book.write_text('{"format": 1, "allo')
    await shim.restart()
    async with refused("FAILED_PRECONDITION", "is damaged"):
        await shim.allocate("b", "1")
    assert [each.code for each in (await get(shim.running)).info.problems] == ["holds_damaged"]
    assert book.read_text() == '{"format": 1, "allo'
    shutil.copy(tmp_path / "backup", book)
    assert await (await shim.restart()).states() == ["busy", "idle"]


@pytest.mark.parametrize(
    "fields", [{"name": ""}, {"spec": "16G"}, {"owner": "\n"}, {"lifetime": Duration(seconds=-1)}], ids=str
)
async def test_a_bad_request_is_refused(shim, fields):
    async with refused("INVALID_ARGUMENT"):
        await shim.allocate(**{"name": "a"} | fields)
