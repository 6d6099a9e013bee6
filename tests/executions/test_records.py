"""A record's file, after any end of the shim."""

import contextlib
import json
from dataclasses import fields, replace

from hypothesis import given
from hypothesis import strategies as st

from gpufleet_shim.jobs.records import Record, RecordStore
from tests.support.executions import ENDED, RUNNING

VALUES = st.recursive(st.none() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3)
CHANGES = st.dictionaries(st.sampled_from([field.name for field in fields(Record)]), VALUES)


def test_a_write_that_was_cut_short_spoils_no_other(tmp_path):
    store, first = RecordStore(tmp_path / "executions"), Record("job-1", 1.0, launch_time=2.0)
    path, last = store.reported_path("job-1"), replace(first, state=ENDED, exit_code=0)
    store.save(first, None)
    size = path.stat().st_size
    store.save(replace(first, state=RUNNING, start_time=3.0), first)
    whole = path.read_bytes()
    for end in range(size, len(whole), 5):
        path.write_bytes(whole[:end])
        assert store.load(path) == first
        store.save(last, first)
        assert store.load(path) == last


@given(st.lists(st.binary() | CHANGES.map(lambda changes: json.dumps(changes).encode()), max_size=3))
def test_any_file_is_damaged_or_can_be_reported(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "record"
    path.write_bytes(b"\n".join([b'{"id": "job-1", "create_time": 1}', *lines]))
    record = None
    with contextlib.suppress(ValueError):
        record = RecordStore(path.parent).load(path)
    assert record is None or record.execution().SerializeToString() is not None
