"""Compute processes on the tool's path."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_accelerators.limits import MAX_HOLDERS, MAX_NAME
from gpufleet_accelerators.nvidia import compute_apps, smi_xml
from gpufleet_accelerators.use import programs
from gpufleet_accelerators.use.processes import Process
from gpufleet_sim.nvidia import add_nvidia
from tests.support.captures import assert_replays
from tests.support.hosts import detect
from tests.support.needs import corpus_file, corpus_names
from tests.support.nvidia_smi import UUID, record_calls, wrap
from tests.support.vendor_tools import pids

HEADER = "gpu_uuid, pid, process_name"


def on_query(tree, script):
    wrap(tree, f"case $1 in --query-compute-apps=*) {script}; exit;; esac")


def answer(tree, *rows):
    """`{0}` in a row is the first accelerator's id."""
    ids = [each.id for each in detect(tree).info.accelerators]
    on_query(tree, f"printf '%s\\n' {shlex.join([HEADER, *(row.format(*ids) for row in rows)])}")


@pytest.mark.parametrize("count", [2, 8])
def test_one_call_tells_of_every_card(tree, count):
    add_nvidia(tree, count=count, busy=range(count))
    calls = record_calls(tree)
    assert pids(detect(tree)) == [[41000 + index] for index in range(count)]
    assert sum(call.startswith("--query-compute-apps") for call in calls()) == 1


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("/opt/venv/bin/python -m serve --key=a/b,c", ["python"]),
        ("./blender", ["blender"]),
        ("[Not Found]", [""]),
        ("x" * 5000, ["x" * MAX_NAME]),
        ("/usr/lib/xorg/Xorg", []),
        ("/usr/libexec/gnome-remote-desktop-daemon", []),
        ("/opt/Chat App/chat --type=gpu-process --enable-features=A,B", []),
        ("nvidia-cuda-mps-server", []),
        ("/usr/bin/nv-hostengine", []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_counts_and_what_it_is_called(tree, tmp_path, command, names):
    add_nvidia(tree, count=1)
    answer(tree, f"{{0}}, 7, {command}")
    [use] = detect(tree).usage.accelerators
    assert [(each.name, each.HasField("user")) for each in use.holders] == [(name, False) for name in names]
    assert command.lower() not in assert_replays(tree, tmp_path)


def test_holders_are_distinct_ordered_and_capped(tree):
    add_nvidia(tree, count=1)
    answer(tree, "{0}, 1, Xorg", *(f"{{0}}, {pid}, job" for pid in [*range(99, 1, -1), 2]))
    assert pids(detect(tree)) == [list(range(2, 2 + MAX_HOLDERS))]


@pytest.mark.parametrize(
    "script",
    [
        "true",
        "echo 'Invalid combination of input arguments.'; exit 2",
        "real --query-gpu=index,uuid,name --format=csv",
        "real --query-gpu=uuid,index,name --format=csv,noheader",
        f"echo '{HEADER}'; real --query-gpu=index,uuid,name --format=csv,noheader",
        f"echo '{HEADER}'; real --query-gpu=uuid,pstate,name --format=csv,noheader",
        f"echo '{HEADER}'; echo '{UUID}, 7, job'",
        f"echo '{HEADER}'; exit 1",
        f"echo '{HEADER}'; sleep 60",
        "yes",
    ],
)
def test_any_other_answer_is_unknown_use_and_no_problem(tree, script):
    add_nvidia(tree, count=2, busy=(0,), readings={0: {"memory.used": "400 MiB"}})
    healthy = detect(tree)
    on_query(tree, script)
    snapshot = detect(tree, tool_seconds=1)
    assert (snapshot.info, snapshot.health, pids(snapshot)) == (healthy.info, healthy.health, [None, None])


def test_a_lost_card_hides_no_other_cards_use(tree):
    add_nvidia(tree, count=3, lost=(1,), busy=(2,))
    assert pids(detect(tree)) == [[], None, [41002]]


def test_a_failed_probe_keeps_the_facts_and_not_the_use(tree):
    add_nvidia(tree, count=1, busy=(0,))
    before = detect(tree).info
    add_nvidia(tree, count=1, busy=(0,), library_version="580.82")
    assert pids(detect(tree, before)) == [None]


def test_in_wsl_no_process_is_not_idle(tree):
    add_nvidia(tree, count=2, wsl=True, busy=(1,))
    assert pids(detect(tree)) == [None, [41001]]


def test_in_a_container_no_process_is_not_idle_and_pids_are_not_looked_up(tree, tmp_path):
    add_nvidia(tree, count=2, busy=(1,))
    tree.add_process(41001, "Xorg")
    tree.link("proc/self/ns/pid", "proc/self/ns/pid:[4026532999]")
    assert pids(detect(tree)) == [None, [41001]]
    assert_replays(tree, tmp_path)


def test_a_process_holds_its_own_slice(tree):
    add_nvidia(tree, model="A100", count=2, mig=True, busy=(0,))
    assert pids(detect(tree)) == [[41000], [41000], [], [], [], []]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("{0}, 7, job", [[7], [7], [7]]),
        ("{2}, 7, job", [[7], [], [7]]),
        ("{0}, [Insufficient Permissions], [N/A]", [None, None, None]),
    ],
)
def test_slices_that_the_xml_does_not_tell_of(tree, row, expected):
    add_nvidia(tree, model="A100", count=1, mig=True)
    answer(tree, row)
    assert pids(detect(tree)) == expected


@pytest.mark.parametrize("name", corpus_names("nvidia/smi/xml/*.xml"))
def test_real_xml_places_only_processes_that_have_an_instance(name):
    text = corpus_file(name).read_text()
    placed = re.findall(r"<compute_instance_id>[0-9]+</compute_instance_id>\s*<pid>([0-9]+)", text)
    gpus, _ = smi_xml.parse(text)
    assert sorted(pid for gpu in gpus for part in gpu.slices for pid in part.pids) == sorted(map(int, placed))


@pytest.mark.parametrize("name", corpus_names("nvidia/smi/csv/*.csv"))
def test_real_gpu_rows_never_pass_for_processes(name):
    assert compute_apps.parse(corpus_file(name).read_text()) is None


commands = st.text(st.characters(exclude_characters="\n"), max_size=20).map(str.strip)


@given(
    st.lists(
        st.builds(Process, st.integers(1, 2**32 - 1), commands, st.integers(0, 10**6), st.just("")),
        max_size=4,
    )
)
def test_rows_survive_any_name_and_warnings(listed):
    rows = (f"{UUID}, {each.pid}, {each.memory_mib} MiB, {each.command}\nWARNING: a, 1, b" for each in listed)
    header = "gpu_uuid, pid, used_gpu_memory [MiB], process_name"
    assert compute_apps.parse("\n".join(["WARNING", header, *rows])).get(UUID, []) == listed


@given(st.integers(4, len(UUID) + 7))
def test_a_cut_row_is_neither_idle_nor_another_pid(length):
    assert compute_apps.parse(f"{HEADER}\n" + f"{UUID}, 12345, job"[:length]) is None


@given(st.from_regex(r"(/[a-z.]{1,5}){0,3}/", fullmatch=True), st.text())
def test_a_name_never_has_arguments(folder, arguments):
    assert programs.short_name(f"{folder}job {arguments}") == "job"
