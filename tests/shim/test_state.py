"""State files keep opening as they gain fields, and are saved whole."""

import asyncio
import dataclasses
import json
import threading

import pytest

from gpufleet_shim.devices import checkpoint
from gpufleet_shim.state import files

KEY = json.dumps(["nvidia", "0000:01:00.0", None, "GPU-1"])
HOLD = {"owner": "ana", "keys": [KEY], "create_time": 1.0, "expire_time": None}
FAULT = {"time": 1.0, "code": "xid", "message": "It fell off the bus.", "xids": [79]}
HISTORY = {"faults": [FAULT], "is_failing": True, "boot_id": "b", "log_seconds": 1.0, "clear_time": 0.0}
# One of each kind of entry, with just the fields that release 0.1.0 writes. Never add to it.
RELEASED_HOLDS = {
    "format": 1,
    "allocations": {"a": HOLD},
    "projects": {"demo": HOLD},
    "cordons": {KEY: "fan"},
    "answers": {"b": {"time": 1.0, "hold": HOLD, "refusal": None}},
    "faults": {KEY: HISTORY},
}


@pytest.fixture
def holds_path(tmp_path):
    path = tmp_path / checkpoint.FILE_NAME
    path.write_text(json.dumps(RELEASED_HOLDS))
    return path


def test_the_released_holds_open(holds_path):
    """If this fails, give the new field a default."""
    loaded = checkpoint.file_in(holds_path.parent).load()
    assert loaded.allocations["a"] == loaded.answers["b"].hold == checkpoint.Hold(**HOLD)
    assert loaded.faults[KEY].faults == [checkpoint.Fault(**FAULT)]


async def test_a_file_gains_a_field_and_still_opens_without_it(holds_path):
    @dataclasses.dataclass
    class Later(checkpoint.Checkpoint):
        jobs: list[str] = dataclasses.field(default_factory=list)

    file = files.json_file(holds_path, Later, checkpoint.FORMAT)
    assert (file.load().jobs, file.load().cordons) == ([], {KEY: "fan"})
    await file.save(dataclasses.replace(file.load(), jobs=["one"]))
    assert file.load().jobs == ["one"]
    assert checkpoint.file_in(holds_path.parent).load().cordons == {KEY: "fan"}


async def test_a_cancelled_save_ends_before_its_caller(tmp_path):
    began, may_end, order = threading.Event(), threading.Event(), []

    def write(state):
        began.set()
        may_end.wait()
        order.append(state)

    saving = asyncio.create_task(files.StateFile(tmp_path / "file", lambda: None, write).save("written"))
    saving.add_done_callback(lambda _: order.append("cancelled"))
    await asyncio.to_thread(began.wait)
    saving.cancel()
    for _ in range(5):
        await asyncio.sleep(0)
    may_end.set()
    await asyncio.wait([saving])
    assert (order, saving.cancelled()) == (["written", "cancelled"], True)
