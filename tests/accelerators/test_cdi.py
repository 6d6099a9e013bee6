"""CDI specs that an upgrade of the driver has left behind."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.common.v1.problem_pb2 import SEVERITY_WARNING
from gpufleet_accelerators import cdi
from gpufleet_accelerators.runtimes import expand_ranges
from gpufleet_sim.nvidia import add_nvidia
from tests.support.captures import assert_replays
from tests.support.devices import NEW, OLD, spec_text
from tests.support.hosts import detect, problem, unpack

ETC, RUN = "etc/cdi/nvidia.yaml", "var/run/cdi/nvidia.json"
GBM = "/usr/lib64/libnvidia-egl-gbm.so.1.1."
WSL = "/usr/lib/wsl/drivers/nv_dispi.inf_amd64_{}/libcuda.so.1.1"


def test_the_case_is_found_and_replays(tree, tmp_path):
    unpack(tree, "../cases/hosts/stale-cdi-spec.json")
    found = problem(snapshot := detect(tree), "cdi_spec_stale")
    assert (
        found.message
        == "/etc/cdi/nvidia.yaml mounts 550.54.14 libraries that are gone (the driver is 550.67)."
    )
    assert found.severity == SEVERITY_WARNING and "nvidia-ctk cdi generate" in found.fix
    assert snapshot.info.accelerators[0].allocatable
    assert_replays(tree, tmp_path)


@pytest.mark.parametrize(
    ("specs", "installed", "expected"),
    [
        ({ETC: [NEW, "/run/nvidia-persistenced/socket"]}, [NEW], None),
        ({RUN: [OLD]}, [NEW], f"/{RUN} mounts 550.67 libraries that are gone"),
        ({ETC: [OLD], RUN: [NEW]}, [NEW], None),
        ({ETC: [NEW], RUN: [OLD]}, [NEW], f"/{RUN} mounts"),
        ({"etc/cdi/gpus.yaml": [OLD]}, [NEW], "/etc/cdi/gpus.yaml mounts"),
        ({"etc/cdi/nvidia.yaml.bak": [OLD]}, [NEW], None),
        ({ETC: [OLD]}, [OLD, NEW], "550.67 libraries that belong to another driver"),
        ({ETC: ["/nix/store/abc/lib/libcuda.so.550.67"]}, [NEW], "550.67 libraries that are gone"),
        ({ETC: [NEW, f"{GBM}1"]}, [NEW, f"{GBM}2"], f"{GBM}1, which is gone"),
        ({ETC: [WSL.format("a")]}, [WSL.format("b")], "libcuda.so.1.1, which is gone"),
        # A shim in a container sees none of the libraries, or those that the toolkit gave it.
        ({ETC: [NEW]}, [], None),
        ({ETC: [OLD]}, [], "550.67 libraries that belong to another driver"),
        ({ETC: [NEW, "/usr/lib64/libEGL_nvidia.so.570.172.08"]}, [NEW], None),
        ({ETC: [NEW]}, ["/usr/lib/libcuda.so.570.172.08"], None),
    ],
)
def test_a_spec_is_stale_only_if_its_libraries_were_replaced(tree, specs, installed, expected):
    add_nvidia(tree, count=1)
    for path, mounts in specs.items():
        tree.write(path, spec_text(["0", "all"], mounts, as_json=path.endswith(".json")))
    tree.write("etc/cdi/other.yaml", spec_text(["0"], [OLD], kind="k8s.device-plugin.nvidia.com/gpu"))
    for path in installed:
        tree.write(path[1:])
    messages = [each.message for each in detect(tree).info.problems if each.code == "cdi_spec_stale"]
    assert [expected in each for each in messages] == [True] if expected else not messages


def test_a_later_folder_hides_only_the_devices_that_it_defines(tree):
    add_nvidia(tree, count=1)
    tree.write(NEW[1:])
    tree.write(ETC, spec_text(["all", "GPU-1"], [OLD]))
    tree.write(RUN, spec_text(["all"], [NEW], as_json=True))
    assert problem(detect(tree), "cdi_spec_stale").message.startswith(f"/{ETC}")


@given(
    st.lists(st.text("GPUal01:.-", min_size=1, max_size=8), max_size=3),
    st.lists(st.text("libso01/._-", max_size=12).map("/".__add__), max_size=3),
    st.booleans(),
)
def test_both_forms_read_alike(devices, paths, as_json):
    parsed = cdi.parse("p", spec_text(devices, paths, as_json=as_json))
    assert parsed == cdi.Spec("p", frozenset(devices), tuple(paths))


@given(st.lists(st.text(max_size=5) | st.sampled_from(["name:", "hostPath: ", '"', "\n", "#", "\0"])))
def test_any_text_gives_printable_fields(pieces):
    parsed = cdi.parse("p", f"kind: {cdi.KIND}\n{''.join(pieces)}")
    assert all(each.isprintable() for each in (*parsed.devices, *parsed.host_paths))


@given(st.text("0123456789- x", max_size=24))
def test_a_range_is_bounded_and_only_amds(name):
    assert 1 <= len(list(expand_ranges("amd", [name]))) <= 256
    assert list(expand_ranges("nvidia", [name])) == [name.strip()]
