"""A wait that gives up says what it saw."""

import asyncio
import contextlib
import sys
from types import SimpleNamespace

import pytest

from gpufleet_rpc.addresses import UnixAddress
from gpufleet_rpc.channels import connect
from gpufleet_sim.nvidia import add_nvidia
from tests.support import waiting
from tests.support.containers import Caller
from tests.support.processes import Process
from tests.support.services import info_of, online
from tests.support.waiting import eventually, patiently, until


@pytest.fixture
def gives_up(monkeypatch):
    @contextlib.contextmanager
    def expect(*parts):
        # Only the deadline is moved, so that a slow machine still has time for the last attempt.
        ticks = iter(range(0, 10**6, waiting.PATIENCE))
        with monkeypatch.context() as patch, pytest.raises(AssertionError) as failure:
            patch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
            yield
        assert [part for part in parts if part not in str(failure.value)] == [], failure.value

    return expect


class Counter:
    def __init__(self):
        self.count = 40 + 1

    def names(self):
        return ["gpu-" + "1"]


def test_it_shows_the_source_the_variables_and_what_each_call_gave(gives_up):
    counter, wanted, tracer = Counter(), ["gpu-2"], sys.gettrace()
    source = "lambda: counter.count > 99 or counter.names() == wanted"
    values = ("counter.count = 41", "Counter.names gave ['gpu-1']", "wanted = ['gpu-2']", "result was False")
    with gives_up("test_waiting.py:", source, *values):
        until(lambda: counter.count > 99 or counter.names() == wanted)
    assert sys.gettrace() is tracer


async def test_it_shows_an_exception_that_the_condition_caught(gives_up):
    async def check():
        with contextlib.suppress(ValueError):
            await asyncio.sleep(0)
            return int("many")

    with gives_up("ValueError", "invalid literal"):
        await eventually(check)


async def test_a_condition_that_holds_at_the_last_attempt_passes(monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE", 0)
    assert (until(lambda: 1), await eventually(lambda: 2)) == (1, 2)


async def test_a_condition_or_a_read_that_hangs_is_named(monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE", 0.01)
    never = asyncio.Event()
    with pytest.raises(AssertionError, match=r"(?s)has not returned.*lambda: never\.wait"):
        await eventually(lambda: never.wait())
    with pytest.raises(AssertionError, match="two lines so far"):
        async with patiently(lambda: "two lines so far"):
            await never.wait()


async def test_a_wait_for_an_instance_shows_the_instance(services, inventory, gives_up):
    await inventory.add((await services.peer("watch", info=info_of(driver="550.1"))).address, "a")
    await inventory.when("a", online)
    wanted = f"{570}.2"
    with gives_up('version: "550.1"', "now.gpu_driver.version == wanted", "wanted = '570.2'"):
        await inventory.when("a", lambda now: now.gpu_driver.version == wanted)


async def test_a_wait_for_a_shim_shows_its_facts_or_holders(services, tree, gives_up):
    add_nvidia(tree, count=1, driver="570.86.15")
    running = await services.shim(tree)
    async with connect(UnixAddress(running.state_dir / "shim.sock")) as channel:
        shim = Caller(channel)
        with gives_up('version: "570.86.15"', "code = 'gpu_lost'"):
            await shim.until_problem("gpu_lost")
        with gives_up("Caller.holders gave {}", "expected = {'GPU-1': ['ada']}"):
            await shim.until_holders({"GPU-1": ["ada"]})


def test_a_wait_for_a_process_shows_its_output(tmp_path, gives_up):
    process = Process(["/bin/sh", "-c", "echo warming; echo slowly >&2; exec sleep 600"], {}, tmp_path / "p")
    try:
        process.wait_for("slowly")
        with gives_up("warming", "slowly", "text = 'ready'"):
            process.wait_for("ready")
    finally:
        process.stop()
    with pytest.raises(AssertionError, match=r"(?s)ended with -15.*ready.*warming.*slowly"):
        process.wait_for("ready")
