"""What the job commands make of their flags, and how they show jobs and hosts."""

import re
import time

import click
import pytest
from click.testing import CliRunner

from gpufleet.common.v1 import job_pb2
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo, ProcessSupport
from gpufleet.common.v1.job_pb2 import Job
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_accelerators.runtimes import RUNTIMES
from gpufleet_cli.commands.submit import submit
from gpufleet_cli.main import cli
from gpufleet_cli.text import host, jobs
from gpufleet_shim.devices import variables as device_variables


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("submit", "Say what to run"),
        ("submit --time 2:00:00 true", "written 2h here"),
        ("submit --time 30 true", "written 30m here"),
        ("submit --time 5:30 true", "written 5m30s here"),
        ("submit --time 1-12 true", "written 1d12h here"),
        ("submit --time 0 true", "not a length of time"),
        ("submit --memory 16 true", "like 512MB or 16GB"),
        ("submit --memory 9999999t true", "not a size"),
        ("submit --cpus nan true", "--cpus"),
        ("submit --after 1,,2 true", "id is empty"),
        ("submit --image= true", "is empty"),
        ("submit -v /a:/b --pull missing true", "Only a container takes --volume and --pull. Add --image"),
        ("submit -e =1 true", "NAME=VALUE"),
        ("submit echo \udcff", "not UTF-8"),
        ("cancel", "Name the jobs"),
        ("cancel --all 4", "Name the jobs"),
        ("cancel --user=", "Name the jobs"),
        ("logs job@1 job@2", "Name one job"),
    ],
)
def test_wrong_usage_is_explained_before_anything_is_sent(arguments, words, tmp_path):
    result = CliRunner().invoke(cli, arguments.split(), env={"GPUFLEET_SERVER": f"unix:{tmp_path}/none"})
    assert (result.exit_code, result.stdout, words in result.stderr) == (2, "", True), result.stderr


@pytest.mark.parametrize("empty", ["", " "])
@pytest.mark.parametrize(
    "flag",
    [
        flag.opts[-1]
        for flag in submit.params
        if isinstance(flag, click.Option)
        and not flag.is_flag
        and flag.name not in ("entrypoint", "state_dir")
    ],
)
def test_submit_refuses_an_empty_value(flag, empty, tmp_path):
    arguments = ["submit", "--image", "busybox", flag, empty, "true"]
    result = CliRunner().invoke(cli, arguments, env={"GPUFLEET_SERVER": f"unix:{tmp_path}/none"})
    assert (result.exit_code, flag in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "name", "is_replaced"),
    [
        *(("", name, True) for name in sorted(device_variables._CHOOSING)),
        *(("--image busybox", name, True) for _, name in RUNTIMES.values()),
        ("--image busybox", "MASTER_PORT", True),
        ("--image busybox", "CUDA_VISIBLE_DEVICES", False),
        ("--gpu 1", "PET_NPROC_PER_NODE", True),
        ("", "PET_NPROC_PER_NODE", False),
        ("", "DSTACK_RUN_NAME", False),
    ],
)
def test_submit_warns_of_a_given_variable_that_the_job_will_not_get(flags, name, is_replaced, tmp_path):
    inherited = {
        "GPUFLEET_SERVER": f"unix:{tmp_path}/none",
        "MASTER_ADDR": "a",
        "DOCKER_CONFIG": str(tmp_path),
    }
    said = CliRunner().invoke(cli, f"submit {flags} -e {name}=hunter2 true", env=inherited).stderr
    assert re.findall(r"Warning: gpufleet decides a job's (\w+)", said) == [name] * is_replaced
    assert "hunter2" not in said


def test_the_table_folds_an_array_and_fits_80_columns(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 10_000)
    monkeypatch.setattr(time, "time_ns", lambda: 10_000 * 10**9)
    sweep = {"name": "sweep", "user": "ada", "array_id": "job@4", "gpu": GpuRequest(spec="1")}
    waiting = {"state": job_pb2.JOB_STATE_PENDING, "reason_code": "resources"}
    listed = [
        Job(id="job@4.1", state=job_pb2.JOB_STATE_RUNNING, instances=["gpu-1"], **sweep),
        Job(id="job@4.2", **waiting, **sweep),
        Job(id="job@4.3", estimated_start_time={"seconds": 13_930}, **waiting, **sweep),
        Job(id="job@5", state=job_pb2.JOB_STATE_PENDING, reason_code="dependency", after=["job@4"]),
        Job(id="job@6", state=job_pb2.JOB_STATE_PENDING, reason_code="new", reason="Odd \x1b[2J."),
    ]
    listed[0].start_time.seconds = 9_250
    listed[3].command.extend(["sh", "-c", "train\n" * 50])
    lines = list(jobs.table(listed, fold=True))
    assert max(map(len, lines)) <= 80
    rows = [re.split(r"  +", line) for line in lines[1:]]
    assert re.fullmatch(r"sh -c train .*\.\.\.", rows[2].pop(1))
    assert rows == [
        ["job@4.1", "sweep", "ada", "running", "1", "12m", "gpu-1"],
        ["job@4", "sweep", "ada", "2 pending", "1", "in 1h5m", "no room yet"],
        ["job@5", "-", "pending", "-", "?", "after job@4"],
        ["job@6", "-", "-", "pending", "-", "?", "Odd \ufffd[2J."],
    ]
    assert len(list(jobs.table(listed))) == 1 + len(listed)


@pytest.mark.parametrize(
    ("support", "pattern"),
    [
        (None, r"Plain processes +no\. .*--processes"),
        (
            ProcessSupport(account="bot", unfenced_reason="The shim is not root."),
            r"admins only, as bot.*sudo: true.*\nFenced +no.*not root\.\nCPU limits +only counted",
        ),
        (
            ProcessSupport(account="root", for_users=True, fenced=True, limits_memory=True),
            r"yes: a user's as their own.*\nFenced +yes.*\n.*only counted\nMemory limits +enforced",
        ),
    ],
)
def test_host_show_says_how_plain_processes_run(support, pattern):
    assert re.search(pattern, "\n".join(host.instance(Instance(info=InstanceInfo(processes=support)))))
