import os
import pwd
import tempfile
from pathlib import Path

import pytest

from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support import needs
from tests.support.hosts import codes, detect, problem
from tests.support.nvidia_smi import NOT_LOADED, say, wrap

TOOL = "usr/lib/wsl/lib/nvidia-smi"
ONLY_FOR_NOBODY = """[ "$(id -un)" = nobody ] ||
{ echo "Failed to initialize NVML: GPU access blocked by the operating system"; exit 255; }"""


@pytest.fixture
def wsl(monkeypatch):
    """A root that another user may enter, unlike pytest's own folders."""
    monkeypatch.delenv("SUDO_USER", raising=False)
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        tree = Tree(Path(folder))
        tree.add_host("laptop", wsl=True)
        add_nvidia(tree, model="RTX4090", count=1, driver="581.29", wsl=True)
        yield tree
    os.umask(umask)


def test_the_windows_tool_is_used_whatever_the_path_says(wsl, monkeypatch):
    monkeypatch.setenv("PATH", "")
    say(wsl, NOT_LOADED, 9)
    snapshot = detect(wsl)
    [gpu] = snapshot.info.accelerators
    assert (gpu.name, gpu.allocatable, gpu.whole_host_only, gpu.device_nodes) == ("RTX4090", True, True, [])
    assert snapshot.info.drivers[0].version == "581.29"
    assert codes(snapshot) == []


def test_wsl_without_an_nvidia_card(wsl):
    (wsl.root / TOOL).unlink()
    snapshot = detect(wsl)
    assert (list(snapshot.info.accelerators), codes(snapshot)) == ([], [])


@pytest.mark.parametrize("told_by", ["probe_user", "sudo", "state_dir", "wsl.conf"])
def test_a_probe_that_works_only_for_an_ordinary_user(wsl, monkeypatch, told_by):
    needs.root_user()
    wrap(wsl, ONLY_FOR_NOBODY, TOOL)
    settings = {}
    if told_by == "probe_user":
        settings["probe_user"] = "nobody"
    elif told_by == "sudo":
        monkeypatch.setenv("SUDO_USER", "nobody")
    elif told_by == "state_dir":
        settings["state_dir"] = wsl.root / "etc"
        os.chown(wsl.root / "etc", pwd.getpwnam("nobody").pw_uid, -1)
    else:
        monkeypatch.setenv("SUDO_USER", "daemon")
        wsl.write("etc/wsl.conf", "[user]\ndefault = nobody")
    snapshot = detect(wsl, **settings)
    assert ([each.name for each in snapshot.info.accelerators], codes(snapshot)) == (["RTX4090"], [])


def test_a_refusal_points_at_the_probe_user(wsl):
    wrap(wsl, ONLY_FOR_NOBODY.replace("nobody", "no-one"), TOOL)
    assert "--probe-user" in problem(detect(wsl), "permission_denied").fix


def test_a_probe_user_who_does_not_exist(tree):
    add_nvidia(tree, count=1)
    assert "no user no-one" in problem(detect(tree, probe_user="no-one"), "probe_failed").message


def test_windows_driver_without_its_tool_is_no_cpu_host(wsl):
    (wsl.root / TOOL).rename(wsl.root / "usr/lib/wsl/lib/libcuda.so.1")
    assert "Windows" in problem(detect(wsl), "tool_missing").fix
