import asyncio
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpufleet.common.v1.terminal_pb2 import Command, ProgramInput, TerminalSize
from gpufleet.errors import FailedPreconditionError, InvalidArgumentError
from gpufleet_docker.engine import Engine
from gpufleet_shim.runtimes import programs
from gpufleet_shim.runtimes.docker import terminals
from tests.support.docker import BUSYBOX
from tests.support.waiting import until

both_kinds = pytest.mark.parametrize("kind", ["process", "container"])
MIB = 2**20


def sh(script, **fields):
    return Command(arguments=["sh", "-c", script], **fields)


def printed(lab, target, script):
    return b"".join(output.stdout for output in lab.client.exec_command(target, sh(script))).decode()


def sleeper():
    """A command whose process can be told from all others, and a function that finds it."""
    seconds = str(random.SystemRandom().randrange(10**6, 10**8))
    return f"sleep {seconds}", lambda: [
        one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", seconds]
    ]


@both_kinds
def test_a_shell_in_a_terminal(lab, kind):
    terminal = lab.terminal("exec", "-it", lab.start_job(kind), "sh")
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
    assert terminal.status() == 7


@both_kinds
def test_a_terminal_has_its_size_from_the_start(lab, kind):
    command = Command(arguments=["stty", "size"], terminal=TerminalSize(rows=17, columns=63))
    outputs = lab.client.exec_command(lab.start_job(kind), command)
    assert b"".join(output.stdout for output in outputs) == b"17 63\r\n"


@both_kinds
def test_pipes_carry_every_byte_and_the_status(lab, kind):
    job, data = lab.start_job(kind), random.Random(1).randbytes(3 * MIB)
    script = "cat; echo problem >&2; exit 3"
    assert lab.pipe("exec", "-i", job, "sh", "-c", script, input=data) == (3, data, b"problem\n")
    assert lab.pipe("exec", job, "--", "cat", input=b"unread") == (0, b"", b"")
    assert lab.pipe("exec", "-i", job, "head", "-c3", input=data) == (0, data[:3], b"")
    script = 'echo "$A $PWD $1"; kill -9 $$'
    done = lab.pipe("exec", "-e", "A=b c", "-w", "/tmp", job, "sh", "-c", script, "sh", "-it")
    assert done == (137, b"b c /tmp -it\n", b"")


@both_kinds
def test_a_command_that_cannot_run(lab, kind):
    job = lab.start_job(kind)
    for command, status, cause in [
        (Command(arguments=["no-such-program"]), 127, b"no-such-program"),
        (Command(arguments=["/tmp"]), 126, b"/tmp"),
        (sh("true", directory="/no/such/folder"), 126, b"/no/such/folder"),
    ]:
        outputs = list(lab.client.exec_command(job, command))
        assert outputs[-1].exit_code == status
        assert cause in b"".join(output.stderr for output in outputs)


def test_containers_are_entered_as_their_own_user(lab):
    lab.shell.run("run", "-dit", "--name", "box", "-u", "1234", "-w", "/bin", *lab.NETWORK, BUSYBOX, "sh")
    try:
        done = lab.shell.run("exec", "-w", "../tmp", "box", "sh", "-c", "id -u; pwd")
        assert done.stdout == "1234\n/tmp\n"
    finally:
        lab.engine.api("DELETE", "/containers/box", force=1)


def test_a_command_is_part_of_its_job_and_only_its_owner_may_start_one(lab):
    tokens = {
        name: {"GPUFLEET_TOKEN": lab.shell.json("user", "add", name, "--account", "nobody")["token"]}
        for name in ("alice", "bob")
    }
    report = "id; pwd; umask; cat /proc/self/cgroup; echo $SECRET $CUDA_VISIBLE_DEVICES $GPUFLEET_JOB_ID"
    script = f"{report}; echo end; exec sleep 600"
    job = lab.start_job(
        "process", "--gpu", "1", "-w", "/tmp", "-e", "SECRET=s3", script=script, **tokens["alice"]
    )
    own = until(lambda: (log := lab.shell.run("logs", job).stdout).endswith("end\n") and log)
    assert "(nobody)" in own and "s3 GPU-" in own
    # The supervisor has the environment, which no shim writes down.
    with lab.shim_killed():
        assert "not online" in lab.shell.run("exec", job, "true", status=1).stderr
    for caller in (tokens["alice"], {}):
        assert lab.shell.run("exec", job, "sh", "-c", f"{report}; echo end", **caller).stdout == own
    assert "alice" in lab.shell.run("exec", job, "true", status=1, **tokens["bob"]).stderr

    terminal = lab.terminal(
        "exec", "-t", job, "sh", "-c", "stat -c %U:%a $(tty) > /dev/tty", **tokens["alice"]
    )
    terminal.expect("nobody:600")
    assert terminal.status() == 0


@both_kinds
def test_a_command_ends_with_its_job(lab, kind):
    job, (sleep, find) = lab.start_job(kind), sleeper()
    with lab.popen("exec", job, "sh", "-c", f"trap '' TERM; {sleep}") as process:
        until(find)
        lab.shell.run("cancel", job)
        lab.last_job()
        assert not find()
        assert process.wait()
    assert "has ended" in lab.shell.run("exec", job, "true", status=1).stderr


@both_kinds
def test_a_hang_up_ends_the_command_but_not_what_it_has_detached(lab, kind):
    job, (sleep, find), (other, find_other) = lab.start_job(kind), sleeper(), sleeper()
    with lab.popen("exec", job, "sh", "-c", f"(setsid {other} &); trap '' HUP; {sleep}; true") as process:
        until(lambda: find() and find_other())
        process.kill()
    until(lambda: not find())
    assert find_other()


@both_kinds
def test_input_that_is_cut_is_not_taken_for_all(lab, kind, tmp_path):
    job, file = lab.start_job(kind), tmp_path / "whole" if kind == "process" else "/tmp/whole"
    command = sh(f"cat > /dev/null; touch {file}", stdin_open=True)
    with pytest.raises(FailedPreconditionError, match="input was cut"):
        list(lab.client.exec_command(job, command, [ProgramInput(data=b"half")]))
    assert printed(lab, job, f"test -e {file}; echo $?") == "1\n"


def test_no_fork_of_a_plain_command_slips_through_a_hang_up(lab, tmp_path):
    job, (sleep, find) = lab.start_job("process"), sleeper()
    # A reader finds the pipe's end only if it outlives the shell, which kills each after starting ten more.
    reader = "(read line <&4; : > went-on) 3>&- & pids[++n % 10]=$!"
    script = f"cd {tmp_path}; mkfifo pipe; exec 3<>pipe 4<pipe; {sleep} 3>&- & "
    script += f"while :; do kill ${{pids[(n + 1) % 10]}} 2>/dev/null; {reader}; done"
    with lab.popen("exec", job, "bash", "-c", script) as process:
        until(find)
        process.kill()
    until(lambda: not find())
    assert printed(lab, job, f"ls {tmp_path}/went-on") == ""


def test_input_stays_open_for_a_plain_command_that_ignores_the_hang_up(lab, tmp_path):
    job, (sleep, find) = lab.start_job("process"), sleeper()
    script = f"trap '' HUP; {sleep} & cat > /dev/null; touch {tmp_path}/whole"
    with lab.popen("exec", "-i", job, "sh", "-c", script) as process:
        until(find)
        process.kill()
    until(lambda: not find())
    assert not (tmp_path / "whole").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
def test_a_signal_gives_the_terminal_back(lab, number):
    sleep, find = sleeper()
    terminal = lab.terminal("exec", "-it", lab.start_job("process"), *sleep.split())
    until(lambda: terminal.is_raw and find())
    terminal.popen.send_signal(number)
    assert terminal.status() == 130
    until(lambda: not find())


def test_a_closed_window_ends_a_shell_in_a_container_and_what_it_waits_for(lab):
    sleep, find = sleeper()
    terminal = lab.terminal("exec", "-it", lab.start_job("container"), "sh")
    terminal.type(f"{sleep}\n")
    until(find)
    terminal.close_window()
    until(lambda: not find())


def test_a_lost_shim_gives_the_terminal_back(lab):
    sleep, find = sleeper()
    terminal = lab.terminal("exec", "-it", lab.start_job("process"), "sh", "-c", f"echo here; {sleep}")
    terminal.expect("here")
    until(find)
    with lab.shim_killed():
        assert terminal.status() == 1
        # The cursor is shown again.
        terminal.expect("\x1b[?25h")
        terminal.expect("Error: On gpu-1")
        until(lambda: not find())


@both_kinds
def test_many_at_once_each_get_their_own(lab, kind):
    job = lab.start_job(kind)

    def echo(number):
        sent = [ProgramInput(data=b"%d\n" % number * 5000), ProgramInput(end=True)]
        outputs = list(lab.client.exec_command(job, sh(f"cat; exit {number}", stdin_open=True), sent))
        return b"".join(output.stdout for output in outputs) == sent[0].data, outputs[-1].exit_code

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(echo, range(20))) == [(True, number) for number in range(20)]


def settled(measure):
    """Waits until a count has stopped growing. A machine that stalls only makes the test weaker."""
    last = None
    while last != (last := measure()) or not last:
        time.sleep(0.5)
    return last


@both_kinds
def test_each_side_is_held_up_by_the_other(lab, kind):
    job, total = lab.start_job(kind), 96 * MIB
    with (
        subprocess.Popen(["head", "-c", str(total), "/dev/zero"], stdout=subprocess.PIPE) as source,
        lab.popen("exec", "-i", job, "cat", stdin=source.stdout) as process,
    ):
        process.stdout.peek(1)
        # All that is between the source and a reader that has stopped, in every process on the way.
        assert settled(lambda: psutil.Process(source.pid).io_counters().write_chars) < total
        assert sum(map(len, iter(lambda: process.stdout.read(MIB), b""))) == total
        assert process.wait() == 0


async def test_a_reader_that_stalls_gets_all_that_was_printed_before_the_exit(lab):
    """Docker drops what is unread soon after an exit. Some of these sizes leave its buffers just full."""
    await asyncio.to_thread(lab.start_job, "container")
    [running] = lab.engine.api("GET", "/containers/json")
    engine, sizes, resumed = (
        Engine(lab.engine.url),
        range(5 * MIB // 4, 7 * MIB // 4, MIB // 32),
        asyncio.Event(),
    )

    async def count(size):
        async with terminals.guest(engine, running["Id"], sh(f"head -c {size} /dev/zero")) as guest:
            output = programs.paced(guest.output(), resumed.wait, guest.is_running)
            return sum([len(data) async for _, data in output]), await guest.exit_code()

    asyncio.get_running_loop().call_later(5, resumed.set)
    assert await asyncio.gather(*map(count, sizes)) == [(size, 0) for size in sizes]


def test_bad_input_is_refused(lab):
    job = lab.start_job("process")
    for arguments, status, words in [
        ((job,), 2, "Say what to run"),
        ((job, "-it", "sh"), 2, "go before TARGET"),
        (("-u", "root", job, "id"), 2, "No such option"),
        (("--node", "1", job, "id"), 2, "has no node 1"),
        (("nothing", "id"), 1, "no container or job"),
    ]:
        assert words in lab.shell.run("exec", *arguments, status=status).stderr
    for flags in ("-it", "-t"):
        status, _, errors = lab.pipe("exec", flags, job, "sh")
        assert (status, b"TTY" in errors) == (1, True)
    for command in (Command(), sh("a\0b"), sh("true", environment={"A=B": "c"})):
        with pytest.raises(InvalidArgumentError):
            list(lab.client.exec_command(job, command))
    with pytest.raises(FailedPreconditionError, match="not interactive"):
        list(lab.client.attach(job))
