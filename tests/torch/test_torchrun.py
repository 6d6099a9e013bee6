"""A bare `torchrun` spans the nodes of a job. `make test-torchrun` installs PyTorch and runs this."""

import json
import shutil
from pathlib import Path

import pytest

from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support import needs

TORCH = needs.TOOLS / "torch/bin"
HOSTS = ("node-a", "node-b")


@pytest.fixture
def two_hosts(shell):
    if not (TORCH / "torchrun").exists():
        needs.missing("PyTorch: run `make test-torchrun`")
    shell.inventory()
    for name in HOSTS:
        tree = Tree(shell.folder / name)
        tree.add_host(name)
        add_nvidia(tree, count=2)
        assert shell.shim(tree.root, "--processes").address
        shell.run("host", "add", f"unix:{shell.folder}/shim-{name}/shim.sock")
    shutil.copy(Path(__file__).with_name("train.py"), shell.folder)
    shell.environment["PATH"] = f"{TORCH}:{shell.environment['PATH']}"
    # Otherwise gloo listens on whatever address this machine's name has.
    shell.environment["GLOO_SOCKET_IFNAME"] = "lo"
    yield shell
    # A job outlives its shim.
    if waiting := [job["id"] for job in shell.json("jobs")["jobs"]]:
        shell.run("cancel", *waiting)


@pytest.mark.parametrize("gpus", [0, 1, 2])
def test_a_bare_torchrun_reduces_across_two_hosts(two_hosts, gpus):
    shell, per_node = two_hosts, max(1, gpus)
    flags, world = ("--gpu", gpus) if gpus else (), 2 * per_node

    done = shell.run("submit", "--nodes", 2, *flags, "--wait", "--", "torchrun", "train.py")

    for rank in range(world):
        assert f"rank {rank} of {world} has {sum(range(1, world + 1))}" in done.stdout
    (job,) = shell.json("jobs", "--all")["jobs"]
    assert (job["state"], sorted(job["instances"])) == ("JOB_STATE_SUCCEEDED", list(HOSTS))
    seen = [json.loads((shell.folder / f"rank-{rank}.json").read_text()) for rank in range(world)]
    assert [process["node"] for process in seen] == [0] * per_node + [1] * per_node
    held = job["accelerator_ids"]
    assert len(set(held)) == 2 * gpus
    for process in seen:
        assert process["gpus"] == ",".join(held[gpus * process["node"] :][:gpus])
