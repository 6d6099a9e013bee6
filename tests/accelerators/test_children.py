import os
import pwd
import threading

import psutil
import pytest

from gpufleet_accelerators import children
from gpufleet_accelerators.children import Children
from tests.support import needs
from tests.support.waiting import until


def run(script, seconds=20, user=None, among=None):
    return (among or Children()).run("tool", ["/bin/sh", "-c", script], os.environ, seconds, user)


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_status_and_both_streams_even_if_not_utf8():
    output = run("printf 'a\\377'; echo b >&2; exit 3")
    assert (output.status, output.stdout, output.stderr, output.failure) == (3, "a\ufffd", "b\n", None)


def test_a_hung_tool_is_killed_with_its_children():
    output = run("trap '' TERM; sleep 60 & echo $!; wait", seconds=0.5)
    assert output.timed_out
    until(lambda: is_dead(int(output.stdout)))


def test_a_flood_is_cut_off():
    output = run("yes")
    assert (output.stdout, output.timed_out, output.failure) == ("", False, "printed more than 8 MiB")


def test_a_grandchild_that_holds_the_pipes_delays_nothing():
    output = run("sleep 60 & echo $!")
    assert (output.status, output.timed_out) == (0, False)
    until(lambda: is_dead(int(output.stdout)))


def test_a_child_that_cannot_be_killed_gets_no_successor(monkeypatch):
    among = Children()
    with monkeypatch.context() as patch:
        patch.setattr(children, "_kill_group", lambda child: None)
        patch.setattr(children, "_KILL_GRACE_SECONDS", 0)
        stuck = int(run("echo $$; exec sleep 60", seconds=0.5, among=among).stdout)
        refused = run("echo ran", among=among)
    os.kill(stuck, 9)
    assert (refused.timed_out, refused.stdout) == (True, "")
    until(lambda: run("echo ran", among=among).stdout == "ran\n")


def test_stopping_kills_what_runs_and_starts_no_more(tmp_path):
    among = Children()
    started = tmp_path / "started"
    threading.Thread(target=lambda: until(started.exists) and among.stop()).start()
    assert run(f"sleep 0.05; touch {started}; sleep 60", among=among).status == -9
    assert run("echo ran", among=among).stdout == ""


@pytest.mark.parametrize(("path", "reason"), [("/no/such/tool", "No such file"), ("/", "Permission denied")])
def test_a_tool_that_cannot_start(path, reason):
    assert reason in Children().run("tool", [path], {}, 5).failure


def test_running_as_another_user():
    needs.root_user()
    assert run('id -un; echo "$USER"', user="nobody").stdout.split() == ["nobody", "nobody"]


def test_anyone_may_name_themselves_as_the_user():
    assert run("id -u", user=pwd.getpwuid(os.geteuid()).pw_name).stdout == f"{os.geteuid()}\n"
