"""What makes a GPU busy besides a job that the driver lists, and what does not."""

import pytest

from gpufleet_accelerators.use import programs
from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import detect


def held(snapshot):
    return [
        ["unlisted" if one.unlisted else one.name for one in each.holders]
        for each in snapshot.usage.accelerators
    ]


@pytest.mark.parametrize(
    ("used_mib", "has_display", "is_held"),
    [(0, False, False), (1024, False, False), (2000, False, True), (2300, True, False), (70000, True, True)],
)
def test_memory_with_no_process(tree, install, used_mib, has_display, is_held):
    words = {"memory.used": f"{used_mib} MiB", "display_active": "Enabled" if has_display else "Disabled"}
    add_nvidia(tree, count=2, readings={1: words})
    expected = [[], ["unlisted"] * is_held]
    assert held(detect(tree)) == expected
    install(USED_1=used_mib, DISPLAY=1 if has_display else -1)
    assert held(detect(tree)) == expected


def test_the_reserve_that_an_old_library_counts_as_used_is_no_use(tree, install):
    add_nvidia(tree, count=2)
    install(OLD=1, USED_1=9000)
    assert held(detect(tree)) == [[], ["unlisted"]]


@pytest.mark.parametrize(
    ("program", "mib", "used_mib", "expected"),
    [
        ("new-panel", 40, 400, []),
        ("Xorg", 4, 4000, ["unlisted"]),
        ("Xorg", 400, 2500, []),
        ("new-panel", 40, 30000, ["unlisted"]),
        ("blender", 9000, 9000, ["blender"]),
    ],
)
def test_a_program_that_draws_and_computes(tree, install, program, mib, used_mib, expected):
    add_nvidia(tree, count=1)
    install(BUSY=0, DRAWS=0, PROGRAM=program, PROCESS_MIB=mib, USED=used_mib)
    assert held(detect(tree)) == [expected]


@pytest.mark.parametrize(
    ("command", "mib", "context", "is_bystander"),
    [
        ("/usr/bin/some-new-terminal", 62, "C+G", True),
        ("/usr/bin/some-new-compositor", 900, "G", True),
        ("lxqt-panel", 200, "", True),
        ("unknown-applet", 20, "", True),
        ("Xorg", None, "", True),
        ("python3", 30, "C+G", True),
        ("python3", 300, "C+G", False),
        ("python3", 30, "", False),
        ("./simulate", 30, "C", False),
        ("./simulate", None, "C+G", False),
        ("isaac-sim", 6000, "C+G", False),
        ("some-game", 7000, "G", False),
        ("./code", 3900, "C", False),
        ("./plasma_sim", 450, "C", False),
        ("gnome-remote-desktop-daemon", 260, "C", True),
    ],
)
def test_a_desktop_is_told_by_rule_and_so_is_its_capture(command, mib, context, is_bystander):
    assert programs.is_bystander([command], mib, context) == is_bystander
    assert programs.is_bystander([programs.anonymous(command)], mib, context) == is_bystander
