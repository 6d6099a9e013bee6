import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_accelerators.amd import recovery
from gpufleet_sim.amd import add_amd
from tests.support.hosts import detect, found, write_log

FAILED = ["GPU reset(2) failed", "ASIC reset failed with error, -62", "amdgpu_device_ip_resume failed (-62)."]
FAILED += ["GPU mode1 reset failed", "device lost from bus!"]
WELL = ["GPU reset(3) succeeded!", "SMU is resumed successfully!"]
HARMLESS = ["Ring gfx_0.0.0 reset failed", "GPU reset begin!", "PSP is resuming..."]


def line(address, words):
    return f"amdgpu {address}: amdgpu: {words}"


@pytest.fixture
def folders(tree):
    tree.add_host("a")
    return add_amd(tree, count=2)


@pytest.mark.parametrize(
    ("messages", "is_down"),
    [
        *(([each], True) for each in FAILED),
        *(([FAILED[0], each], False) for each in WELL),
        ([WELL[0], FAILED[0], HARMLESS[1]], True),
        (HARMLESS, False),
    ],
    ids=str,
)
def test_the_last_word_of_the_log_decides(tree, folders, messages, is_down):
    write_log(tree, *(line(folders[1].rpartition("/")[2], each) for each in messages))
    snapshot = detect(tree)
    assert found(snapshot) == [("gpu_needs_reset", 1)] * is_down
    assert [each.allocatable for each in snapshot.info.accelerators] == [True, not is_down]


def test_a_failure_to_wake_shows_without_the_log(tree, folders):
    (tree.root / "dev/kmsg").unlink()
    tree.write(f"{folders[0]}/power/runtime_status", "suspended")
    tree.write(f"{folders[1]}/power/runtime_status", "error")
    assert found(detect(tree)) == [("gpu_needs_reset", 1)]


def test_the_card_that_led_a_reset_is_not_blamed_for_another():
    lines = [line("0000:02:00.0", FAILED[1]), line("0000:01:00.0", "GPU reset end with ret = -62")]
    assert recovery.failures(lines) == {"0000:02:00.0": "reset"}


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(FAILED + WELL), st.text(max_size=5))))
def test_each_card_has_its_own_story(told):
    last = {f"0000:0{card}:00.0": words for card, words, _ in told}
    lines = [f"{line(f'0000:0{card}:00.0', words)} {noise}" for card, words, noise in told]
    assert recovery.failures(lines).keys() == {address for address, words in last.items() if words in FAILED}
