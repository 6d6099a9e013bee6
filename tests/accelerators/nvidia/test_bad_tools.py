"""An nvidia-smi that is old, noisy, broken or hung."""

import pytest

from gpufleet.common.v1 import health_pb2
from gpufleet_accelerators.nvidia import fields
from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import codes, detect, problem
from tests.support.nvidia_smi import record_calls, reject, say, usable, wrap


@pytest.fixture
def healthy(tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=2)
    return detect(tree).info


@pytest.mark.parametrize(
    "script",
    [
        pytest.param('echo "WARNING: a, b, c"; real "$@"; echo "note" >&2; exit', id="warnings"),
        pytest.param("printf '\\377\\376\\n'", id="not UTF-8"),
        pytest.param('case $1 in --query*) real "$1" --format=csv,noheader; exit;; esac', id="no header"),
        pytest.param('real "$@" | sed "s/$/\\r/"; exit', id="CRLF"),
        pytest.param(
            'case $1 in --version) exit 2;; "") echo "| CUDA Version: 12.8 |"; exit;; esac', id="table"
        ),
    ],
)
def test_noise_changes_nothing(tree, healthy, script):
    wrap(tree, script)
    assert detect(tree).info == healthy


@pytest.mark.parametrize("failure", ["exit 1", "echo nonsense; exit", "exec sleep 60"])
def test_extra_calls_fail_alone(tree, healthy, failure):
    wrap(tree, f"case $1 in --query*) ;; *) {failure};; esac")
    snapshot = detect(tree, tool_seconds=1)
    assert snapshot.info.accelerators == healthy.accelerators
    assert codes(snapshot) == []


@pytest.mark.parametrize(
    ("unknown", "queries"),
    [
        (["gpu_recovery_action"], 2),
        (["remapped_rows.*", "gpu_recovery_action"], 2),
        (["compute_cap", "remapped_rows.*", "fabric.*", "gpu_recovery_action"], 2),
        (["compute_cap", "mig.*", "remapped_rows.*", "fabric.*", "gpu_recovery_action"], 3),
        (["compute_cap", "pci.device_id", "mig.*", "pstate", "ecc.*", "re*", "fabric.*", "gpu_re*"], 3),
    ],
)
def test_fields_that_an_old_driver_does_not_know(tree, healthy, unknown, queries):
    reject(tree, *unknown)
    calls = record_calls(tree)
    snapshot = detect(tree)
    if "compute_cap" in unknown:
        for each in healthy.accelerators:
            each.ClearField("compute_capability")
    assert snapshot.info.accelerators == healthy.accelerators
    assert set(codes(snapshot)) <= {"check_skipped"}
    assert sum(fields.PRODUCT in call for call in calls() if call.startswith("--query-gpu")) == queries
    assert len(calls()) <= queries + 9


def test_a_check_whose_fields_cannot_be_had_is_skipped(tree, healthy):
    wrap(tree, 'case $1 in *ecc*|-q) echo "Invalid combination"; exit 2;; esac')
    snapshot = detect(tree)
    assert usable(snapshot) == [True, True]
    assert snapshot.health.status == health_pb2.HEALTH_STATUS_UNVERIFIED
    assert "ecc" in problem(snapshot, "check_skipped").message


def test_a_comma_in_a_name(tree):
    add_nvidia(tree, count=1, readings={0: {"name": "NVIDIA Z100, Rev. B, 80GB"}})
    [gpu] = detect(tree).info.accelerators
    assert (gpu.product, gpu.name, gpu.memory_mib) == ("NVIDIA Z100, Rev. B, 80GB", "Z100", 81559)


@pytest.mark.parametrize("word", ["[N/A]", "N/A", "[Not Supported]", "[Unknown Error]", "", "-1", "9" * 30])
def test_what_is_no_value_stays_unknown(tree, word):
    tree.write("proc/sys/kernel/arch", "x86_64")
    add_nvidia(tree, count=1, readings={0: {"memory.total": word, "compute_cap": word}})
    [gpu] = detect(tree).info.accelerators
    assert gpu.allocatable
    assert not gpu.HasField("memory_mib")
    assert not gpu.HasField("compute_capability")


def test_good_rows_beside_a_failure(tree, healthy):
    wrap(tree, 'real "$@"; exit 1')
    snapshot = detect(tree)
    assert snapshot.info.accelerators == healthy.accelerators
    assert problem(snapshot, "probe_failed").message == "nvidia-smi exited with status 1."


def test_an_inforom_warning_concerns_its_gpu_and_is_no_failure(tree, healthy):
    wrap(tree, 'real "$@"; echo "WARNING: infoROM is corrupted at gpu 0000:14:00.0"; exit 14')
    snapshot = detect(tree)
    assert (codes(snapshot), usable(snapshot)) == (["inforom_corrupted"], [True, True])
    assert snapshot.info.problems[0].accelerator_id == healthy.accelerators[1].id


def test_slices_that_cannot_be_listed(tree):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=1, mig=True)
    wrap(tree, '[ "$1" = -L ] && exit 1')
    snapshot = detect(tree)
    assert (codes(snapshot), usable(snapshot)) == (["mig_slices_unknown"], [False])


def test_a_truncated_row_is_no_lost_gpu(tree, healthy):
    wrap(tree, 'real "$@" | head -c -100; exit')
    snapshot = detect(tree, healthy)
    assert [(each.memory_mib, each.stale) for each in snapshot.info.accelerators] == [
        (81559, False),
        (81559, True),
    ]
    assert usable(snapshot) == [True, True]
    assert "probe_failed" in codes(snapshot)


@pytest.mark.parametrize(
    "script", ["echo nonsense", "exit 0", "kill -SEGV $$", "exec yes", "yes 'a, b, c, d, e, f' | head -9999"]
)
def test_a_broken_tool_leaves_what_the_kernel_says(tree, healthy, script):
    tree.add_tool("usr/bin/nvidia-smi", script)
    snapshot = detect(tree)
    assert [each.id for each in snapshot.info.accelerators] == [each.id for each in healthy.accelerators]
    assert codes(snapshot) == ["probe_failed", "check_skipped"]


def test_thousands_of_rows_are_capped(tree):
    rows = (f"{n}, GPU-{n}, {n:04x}:01:00.0, NVIDIA L4, 23034, 570.1" for n in range(5000))
    tree.write("rows", "\n".join(["index, uuid, pci.bus_id, name, memory.total, driver_version", *rows]))
    tree.add_tool("usr/bin/nvidia-smi", f"cat {tree.root}/rows")
    assert "too_many_accelerators" in codes(detect(tree))


def test_a_hung_tool_is_run_once(tree, healthy):
    tree.add_tool("usr/bin/nvidia-smi", "exec sleep 60")
    calls = record_calls(tree)
    snapshot = detect(tree, healthy, tool_seconds=0.5)
    assert len(calls()) == 1
    assert codes(snapshot)[0] == "probe_timeout"
    assert [(each.memory_mib, each.stale) for each in snapshot.info.accelerators] == [(81559, True)] * 2


def test_missing_permissions(tree, healthy):
    say(tree, "Failed to initialize NVML: Insufficient Permissions", 4)
    assert "usermod" in problem(detect(tree), "permission_denied").fix


def test_cells_in_other_columns_are_no_facts(tree, healthy):
    say(tree, f"0, {healthy.accelerators[0].id}, NVIDIA H100, 81559, 00000000:13:00.0, 570.1")
    snapshot = detect(tree)
    assert [each.name for each in snapshot.info.accelerators] == ["H100", "H100"]
    assert "probe_failed" in codes(snapshot)
