"""`gpufleet offer --nodes`."""

import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpufleet_cli.main import cli
from tests.support.needs import corpus_file, corpus_names

MAX_Q = {"nvidia.com/gpu.product": "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Edition"}


def node(labels, name="studio", gpus=2):
    amounts = {"cpu": "48", "memory": "256Gi", "nvidia.com/gpu": str(gpus)}
    status = {"capacity": amounts, "allocatable": amounts}
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}


def pod(gpus):
    spec = {"nodeName": "studio", "containers": [{"resources": {"requests": {"nvidia.com/gpu": str(gpus)}}}]}
    return {"kind": "Pod", "metadata": {"name": "train", "namespace": "ml"}, "spec": spec}


@pytest.fixture
def offer(shell):
    def run(source, *arguments, status=0):
        if not isinstance(source, Path):
            (shell.folder / "nodes.json").write_text(json.dumps({"kind": "List", "items": source}))
            source = shell.folder / "nodes.json"
        done = CliRunner().invoke(cli, ["offer", "--nodes", str(source), *arguments], env=shell.environment)
        assert done.exit_code == status, done.exception
        assert not shell.state_dir.exists()
        return done.output

    return run


@pytest.mark.parametrize("name", corpus_names("kubernetes/nodes/*.json"))
def test_every_corpus_node(offer, name):
    expected = json.loads(corpus_file("kubernetes/expected.json").read_text())[Path(name).name]
    reply = json.loads(offer(corpus_file(name), "--gpu", "1..", "-o", "json"))
    found = {
        each["gpu"].get("profile") if "mig_slices" in expected else None: (
            each["gpu"]["vendor"],
            each["gpu"].get("name"),
            each["gpu"].get("memory_mib"),
            each["available"],
            each.get("free_shares"),
        )
        for each in reply["offers"]
    }
    model, count = (expected["vendor"], expected["canonical"]), expected["allocatable_count"]
    wanted = {
        profile: (*model, slices["memory_mib"], slices["count"], None)
        for profile, slices in expected.get("mig_slices", {}).items()
    }
    if count and expected["schedulable"]:
        is_shared = expected["sharing"] in ("time-slicing", "mps")
        amounts = (expected["physical_count"], count) if is_shared else (count, None)
        wanted[None] = (*model, expected["memory_mib"], *amounts)
    assert (found, len(reply["offers"])) == (wanted, len(wanted))
    assert bool(reply["near_misses"]) == bool(expected["vendor"] and not wanted)


@pytest.mark.parametrize("memory_label", [{}, {"nvidia.com/gpu.memory": "97887"}])
def test_the_rtx_pro_6000(offer, memory_label):
    assert offer([node(MAX_Q | memory_label)], "--gpu", "1..").splitlines() == [
        "INSTANCE  GPU                AVAILABLE  CPUS  MEMORY",
        "studio    RTXPRO6000:96GB:1  2          24    128 GiB",
    ]


def test_one_node_in_yaml_with_no_service_and_no_state_folder(shell):
    (shell.folder / "node.yml").write_text(
        "kind: Node\nmetadata:\n  name: bare\nstatus:\n  allocatable:\n    nvidia.com/gpu: 4\n"
    )
    assert "bare      nvidia:?:3  4" in shell.run("offer", "--nodes", "node.yml", "--gpu", "3..").stdout
    assert not shell.state_dir.exists()


@pytest.mark.parametrize("taken", [0, 3, 4, 7])
def test_shared_cards_are_counted_as_cards(offer, taken):
    shared = node(MAX_Q | {"nvidia.com/gpu.replicas": "4", "nvidia.com/gpu.count": "2"}, gpus=8)
    [found] = json.loads(offer([shared, pod(taken)], "-o", "json"))["offers"]
    assert (found["available"], found["free_shares"]) == (math.ceil((8 - taken) / 4), 8 - taken)
    assert f"time-sliced, {8 - taken} free share" in offer([shared, pod(taken)])
    assert "it has 2, not 8" in offer([shared], "--gpu", "8")


def test_slices_are_shown_as_slices(offer):
    lines = offer(corpus_file("kubernetes/nodes/gfd-h100-mig-mixed.json"), "--gpu", "H100:20GB").splitlines()
    assert (len(lines), "H100:20GB:1" in lines[1], lines[1].endswith("MIG slice 2g.20gb")) == (2, True, True)


def test_no_match_says_what_came_closest(offer):
    assert offer([node(MAX_Q), node(MAX_Q, "a"), node(MAX_Q, "b"), pod(1)], "--gpu", "4090").splitlines() == [
        "No offer matches.",
        "4090 is read as a count. For the model, write RTX4090.",
        "",
        "These came closest:",
        "INSTANCE      HAS                WHY NOT",
        "a and 1 more  RTXPRO6000:96GB:2  it has 2, not 4090",
        "studio        RTXPRO6000:96GB:2  it has 2, not 4090",
    ]


def test_text_from_a_node_stays_text(offer):
    for gpu in ("1", "9"):
        shown = offer([node(MAX_Q, "a\x1b[2Jb")], "--gpu", gpu)
        assert ("[2Jb" in shown, "\x1b" in shown) == (True, False)


def test_wrong_usage(offer, tmp_path):
    assert "no fleet" in offer([], "--fleet", "lab", status=2)
    assert "empty" in offer([], "--gpu", "", status=2)
    assert "absent.json" in offer(tmp_path / "absent.json", status=1)


def case(name):
    return corpus_file(f"../cases/nodes/{name}.json")


@pytest.mark.parametrize(
    ("name", "flags", "offers", "words"),
    [
        ("aks-sku-taint", [], {}, "--tolerate sku=gpu:NoSchedule"),
        (
            "aks-sku-taint",
            ["--tolerate", "sku=gpu:NoSchedule"],
            {"aks-gpu-0": ("A100", 2, None)},
            "tainted with",
        ),
        ("dra", [], {"dra-only": ("H100", 2, None)}, "H100:80GB"),
        ("hami-split", [], {"gpu-a": ("RTX4090", 2, 20), "gpu-b": ("T4", 1, 10)}, "RTX4090:24GB"),
        ("hami-split", ["--gpu", "16"], {}, "it has 2, not 16"),
        ("kubevirt-passthrough", [], {}, "A100:40GB:4  they are kept for virtual machines"),
        ("node-condition-gpu-fault", [], {}, "GPU fault (SysLogsXIDError=True)"),
        (
            "replicas-label-stale",
            [],
            {"gpu-a": ("T4", 1, 4)},
            "gpu.count (1) and the capacity of nvidia.com/gpu (4)",
        ),
        ("replicas-label-stale", ["--gpu", "3"], {}, "it has 1, not 3"),
        ("volcano-vgpu", [], {"gpu-a": ("H100", 8, 80)}, "80 free shares"),
    ],
)
def test_the_cases(offer, name, flags, offers, words):
    found = json.loads(offer(case(name), *flags, "-o", "json"))["offers"]
    assert {
        each["instance"]: (each["gpu"]["name"], each["available"], each.get("free_shares")) for each in found
    } == offers
    assert words in offer(case(name), *flags)


def test_every_taint_must_be_tolerated_and_none_opens_a_cordoned_node(offer):
    taints = [{"key": "sku", "value": "gpu", "effect": "NoSchedule"}, {"key": "spot", "effect": "NoExecute"}]
    tainted, both = node(MAX_Q) | {"spec": {"taints": taints}}, ["--tolerate", "sku", "--tolerate", "spot"]
    assert "offered with `--tolerate spot:NoExecute`" in offer([tainted], *both[:2])
    assert "AVAILABLE" in offer([tainted], *both)
    tainted["spec"]["unschedulable"] = True
    assert "not schedulable (cordoned" in offer([tainted], *both)
