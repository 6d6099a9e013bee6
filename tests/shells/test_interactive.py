import random
import signal

import pytest

from gpufleet.common.v1.job_pb2 import JOB_STATE_CANCELLED
from gpufleet.errors import FailedPreconditionError
from tests.support.waiting import until

every_kind = pytest.mark.parametrize("kind", ["process", "container", "run"])
# As a container's first process, a shell ignores the signals that it has no trap for.
WAITING = ("sh", "-c", "trap exit HUP TERM; echo ready; while :; do sleep 0.1; done")


@every_kind
def test_a_shell_in_a_terminal(lab, kind):
    terminal = lab.terminal(*lab.starter(kind, "-it", "--gpu", "1"), "sh")
    terminal.type("echo early-$((6 * 7))-$TERM\n")
    terminal.expect("early-42-vt220")
    assert terminal.is_raw
    terminal.type("stty size\r")
    terminal.expect("31 101")
    terminal.resize(50, 132)
    terminal.type("until [ \"$(stty size)\" = '50 132' ]; do sleep 0.05; done; echo resized-$?\r")
    terminal.expect("resized-0")
    terminal.type("sh -c 'echo asleep-$?; exec sleep 600'\r")
    terminal.expect("asleep-0")
    terminal.type("\x03")
    terminal.expect("^C")
    terminal.type("echo interrupted-$?; exit 7\r")
    terminal.expect("interrupted-130")
    assert (terminal.status(), "failed" in terminal.screen) == (7, False)
    job = lab.last_job()
    assert job.exit_code == 7
    assert "early-42" in lab.shell.run("logs", job.id).stdout


@every_kind
def test_a_program_that_exits_at_once_loses_no_output(lab, kind):
    terminal = lab.terminal(*lab.starter(kind, "-t"), "sh", "-c", "test -t 1 && echo quick-$?")
    assert terminal.status() == 0
    assert terminal.screen.count("quick-0") == 1


def test_a_process_has_its_size_from_the_start(lab):
    terminal = lab.terminal(*lab.starter("process", "-it"), "stty", "size", size=(17, 63))
    terminal.expect("17 63")
    assert terminal.status() == 0


@every_kind
def test_pipes_carry_every_byte_and_the_status(lab, kind):
    data = random.Random(1).randbytes(3 * 2**20)
    script = "echo problem >&2; cat; exit 3"
    status, output, errors = lab.pipe(*lab.starter(kind, "-i"), "sh", "-c", script, input=data)
    assert (status, output == data, b"problem\n" in errors) == (3, True, True)


def test_a_job_prints_more_than_its_log_keeps_to_a_caller(lab):
    size = 80 * 2**20
    status, output, _ = lab.pipe(*lab.starter("process", "-i"), "head", "-c", str(size), "/dev/zero")
    assert (status, len(output)) == (0, size)


@every_kind
@pytest.mark.parametrize("leaving", ["terminated", "killed", "window closed"])
def test_work_ends_with_its_caller(lab, kind, leaving):
    terminal = lab.terminal(*lab.starter(kind, "-it", "--gpu", "2"), *WAITING)
    terminal.expect("ready")
    if leaving == "terminated":
        terminal.popen.send_signal(signal.SIGTERM)
        assert terminal.status() == 130
    elif leaving == "killed":
        # By now it has attached.
        terminal.type("echoed")
        terminal.expect("echoed")
        until(lambda: not lab.is_idle())
        terminal.popen.kill()
    else:
        terminal.close_window()
    terminal.popen.wait()
    until(lab.is_idle)
    assert lab.last_job().state == JOB_STATE_CANCELLED


def test_a_lost_shim_gives_each_terminal_back_and_the_next_stops_the_work(lab):
    terminals = [
        lab.terminal(*lab.starter(kind, "-it", *flags), *WAITING)
        for kind, flags in (("process", ()), ("container", ("--gpu", "1")), ("run", ("--gpu", "1")))
    ]
    for terminal in terminals:
        terminal.expect("ready")
    with lab.shim_killed():
        assert [terminal.status() for terminal in terminals] == [1, 1, 1]
    until(lambda: lab.is_idle() and not list(lab.client.list_jobs()))


def test_a_waiting_job_says_why_and_ctrl_c_cancels_it(lab):
    holder = lab.start_job("process", "--gpu", "2")
    first = lab.terminal(*lab.starter("process", "-it", "--gpu", "1"), "sh")
    first.expect("Queued")
    [_, waiting] = lab.client.list_jobs()
    first.expect(until(lambda: lab.client.get_job(waiting.id).reason)[:15])
    assert not first.is_raw
    first.type("\x03")
    assert first.status() == 130
    assert lab.last_job().state == JOB_STATE_CANCELLED

    second = lab.terminal(*lab.starter("process", "-it", "--gpu", "1"), "sh")
    second.expect("Queued")
    second.resize(40, 90)
    second.type("stty size; exit 4\n")
    lab.client.cancel_jobs([holder])
    second.expect("40 90")
    assert second.status() == 4


def test_a_job_takes_one_caller_and_a_cancel_ends_their_session(lab):
    terminal = lab.terminal(*lab.starter("process", "-it"), *WAITING)
    terminal.expect("ready")
    [job] = lab.client.list_jobs()
    with pytest.raises(FailedPreconditionError, match="one caller"):
        list(lab.client.attach(job.id))
    lab.client.cancel_jobs([job.id])
    assert terminal.status() != 0
    terminal.expect("cancelled")


def test_bad_input_is_refused_before_anything_is_queued(lab):
    before = len(list(lab.client.list_jobs(all=True)))
    for flags in (("--array", "1-2"), ("--nodes", "2"), ("--retries", "1"), ("-o", "json")):
        status, _, errors = lab.pipe(*lab.starter("process", "-i", *flags), "cat")
        assert (status, f"Leave out {flags[0]}" in errors.decode()) == (2, True)
    for kind in ("process", "run"):
        status, _, errors = lab.pipe(*lab.starter(kind, "-it"), "sh")
        assert (status, b"not a TTY" in errors) == (1, True)
    assert len(list(lab.client.list_jobs(all=True))) == before
