import json

import pytest

from gpufleet_accelerators.capture import capture
from gpufleet_accelerators.settings import Settings
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_sim import fleet
from gpufleet_sim.amd import add_amd
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.captures import assert_replays, everything_in
from tests.support.devices import add_network
from tests.support.hosts import detect, unpack
from tests.support.needs import corpus_file, corpus_names
from tests.support.nvidia_smi import wrap
from tests.support.vendor_tools import add_tool


@pytest.mark.parametrize("model", fleet.DEMO, ids=lambda model: model.name)
def test_a_simulated_host_replays_without_its_details(tree, tmp_path, model):
    model.build(tree.root)
    add_network(tree, ("eth0", "10.44.55.66", 24))
    assert_replays(tree, tmp_path)


def test_a_mounted_host_replays_without_its_addresses(tree, tmp_path):
    tree.add_host("mounted")
    add_network(tree, ("eth0", "10.44.55.66", 24), folder="proc/1/net")
    subnet_in_routes = "00372c0a"
    assert subnet_in_routes in everything_in(tree.root)
    assert subnet_in_routes not in assert_replays(tree, tmp_path)


@pytest.mark.parametrize("name", [*corpus_names("*/hosts/*"), *corpus_names("amd/kfd/*")])
def test_a_real_tree_replays_without_its_details(tree, tmp_path, name):
    unpack(tree, name)
    assert_replays(tree, tmp_path)


@pytest.mark.parametrize("name", corpus_names("tenstorrent/smi/*"))
def test_a_real_tool_replays_without_its_details(tree, tmp_path, name):
    add_tool(tree, "usr/bin/tt-smi", corpus_file(name).read_bytes())
    assert_replays(tree, tmp_path)


def test_an_id_is_replaced_in_decimal_too(tree, tmp_path):
    add_amd(tree, count=1)
    in_decimal = str(int(detect(tree).info.accelerators[0].hardware_id, 16))
    assert in_decimal in everything_in(tree.root)
    assert in_decimal not in assert_replays(tree, tmp_path)


def test_people_and_their_programs_are_left_out(tree, tmp_path):
    tree.add_host("ws.secret.example")
    add_nvidia(tree, count=1)
    address = detect(tree).info.accelerators[0].pci_address.removesuffix(".0")
    tree.write("proc/version", "Linux version 6.8.0 (quillon@buildbox) (gcc 13)")
    tree.write(
        "dev/kmsg", f"4,1,1,-;usb: webcam\n4,2,2,-;NVRM: Xid (PCI:{address}): 13, pid=7, name=thesis, Fault"
    )
    tree.add_tool("usr/bin/tt-smi", "echo 'File \"/home/quillon/x.py\" failed on ws'; exit 1")
    replayed = capture(Settings(root=tree.root), tmp_path / "made")
    assert "xid_application" in [problem.code for problem in replayed.info.problems]
    saved = everything_in(tmp_path / "made")
    assert not [
        word for word in ("quillon", "buildbox", "thesis", "webcam", "secret", "on ws") if word in saved
    ]


def test_a_host_named_after_its_vendor_still_replays(tree, tmp_path):
    tree.add_host("nvidia")
    add_nvidia(tree, count=1)
    info = capture(Settings(root=tree.root), tmp_path / "made").info
    assert (info.hostname, info.accelerators[0].name, list(info.problems)) == ("captured-host", "H100", [])


def test_a_replay_runs_nothing(tree, tmp_path):
    add_nvidia(tree, count=1)
    capture(Settings(root=tree.root), tmp_path / "made")
    made = Tree(tmp_path / "made")
    made.add_tool("usr/bin/nvidia-smi", f"touch {tmp_path}/ran")
    assert detect(made).info.accelerators[0].memory_mib == 81559
    assert not (tmp_path / "ran").exists()


def test_nothing_is_overwritten(tree, tmp_path):
    with pytest.raises(FailedPreconditionError, match="in the way"):
        capture(Settings(root=tree.root), tmp_path)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        (json.dumps({"format": 1, "disk_mib": -1}), "damaged"),
        ('{"format": 9}', "newer"),
    ],
)
def test_a_bad_capture_is_refused(tree, manifest, words):
    tree.write("gpufleet-capture.json", manifest)
    with pytest.raises(FailedPreconditionError, match=words):
        detect(tree)


@pytest.mark.parametrize(
    ("printed", "secrets"),
    [
        ("<serial>1653723052734</serial><pdi>0x8c1f2a7b55d0e913</pdi>", ["1653723052734", "8c1f2a7b55d0"]),
        ("<gpu_fabric_guid>0x3a5b7c9d1e2f4a6b</gpu_fabric_guid>", ["3a5b7c9d1e2f"]),
        ("<process_name>/srv/thesis/train</process_name>", ["thesis"]),
        ("| Processes:  |\n|  0  N/A  N/A  77  C  ./thesis  10MiB |", ["thesis"]),
        ('{"pid": 7, "command": "python \\"my\\" thesis.py"}', ["thesis"]),
        ("zeus.lab.example cannot reach 192.168.7.44 or 10.9.8.7.", ["lab.example", "168.7.44", "10.9.8.7"]),
        ("quillon may not write to /home/quillon/.cache", ["quillon"]),
    ],
)
def test_what_a_tool_tells_of_people_is_left_out(tree, tmp_path, printed, secrets):
    tree.add_host("zeus")
    add_nvidia(tree, count=1)
    tree.write("printed", printed)
    wrap(tree, f'[ "$1" = --version ] && cat {tree.root}/printed >&2')
    saved = assert_replays(tree, tmp_path)
    assert [secret for secret in secrets if secret in saved] == []


def test_names_that_people_chose_are_left_out(tree, tmp_path):
    add_nvidia(tree, count=2)
    wrap(tree, 'real "$@" | grep -v "^1, "; exit')
    for path in ("dev/quillon-vg/root", "etc/cdi/quillon.yaml", "srv/quillon/report"):
        tree.write(path)
    tree.link("dev/stdout", "srv/quillon/report")
    capture(Settings(root=tree.root), tmp_path / "made")
    assert "quillon" not in everything_in(tmp_path / "made")


@pytest.mark.parametrize("hostname", ["gpu", "amdgpu", "asic"])
def test_a_host_named_like_a_word_of_its_tools_still_replays(tree, tmp_path, hostname):
    tree.add_host(hostname)
    add_amd(tree, count=1)
    add_nvidia(tree, count=1, mig=True)
    original, replayed = detect(tree).info, capture(Settings(root=tree.root), tmp_path / "made").info
    assert [each.memory_mib for each in replayed.accelerators] == [
        each.memory_mib for each in original.accelerators
    ]
    assert (replayed.drivers, replayed.problems) == (original.drivers, original.problems)


def test_an_unusual_uuid_is_still_one(tree, tmp_path):
    add_nvidia(tree, count=1, wsl=True, readings={0: {"uuid": "GPU-rack7-slot2"}})
    assert "rack7" not in assert_replays(tree, tmp_path)
