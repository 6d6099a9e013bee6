"""Checks on a capture: that it replays, and what it holds."""

import shutil

from gpufleet_accelerators.capture import capture
from gpufleet_accelerators.settings import Settings
from gpufleet_sim.tree import Tree
from tests.support.hosts import detect
from tests.support.vendor_tools import pids


def anonymous(snapshot):
    """The snapshot as text, with each personal detail numbered."""
    info = snapshot.info
    details = [value for each in info.accelerators for value in (each.hardware_id, each.board_id)]
    text = f"{info}{snapshot.health}"
    for number, detail in enumerate(filter(None, [*details, info.boot_id, info.hostname, *info.addresses])):
        text = text.replace(detail, f"<{number}>")
    return text


def everything_in(folder):
    paths = list(folder.rglob("*"))
    return "\n".join(
        [*(str(p.relative_to(folder)) for p in paths), *(p.read_text() for p in paths if p.is_file())]
    )


def assert_replays(tree, tmp_path):
    original = detect(tree)
    capture(Settings(root=tree.root), tmp_path / "made")
    shutil.rmtree(tree.root)
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    replayed = detect(Tree(moved))
    assert (anonymous(replayed), pids(replayed)) == (anonymous(original), pids(original))
    saved, info = everything_in(moved).lower(), original.info
    ids = [value for each in info.accelerators for value in (each.hardware_id, each.board_id)]
    for detail in filter(None, [*ids, info.hostname, info.boot_id, *info.addresses]):
        assert detail.lower() not in saved
    assert not [path for path in moved.rglob("*") if path.is_file() and path.stat().st_mode & 0o111]
    return saved
