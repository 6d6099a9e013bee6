"""Stand-ins for vendors' tools, and the corpus's expected values."""

import json
import shlex

from tests.support.needs import corpus_file


def add_tool(tree, path, stdout="", *, stderr="", status=0, first=""):
    """The tool runs the shell line `first`, notes its arguments for `calls`, and prints what it is given."""
    printed = tree.root / f"{path.rpartition('/')[2]}.stdout"
    printed.write_bytes(stdout if isinstance(stdout, bytes) else stdout.encode())
    lines = (
        f'echo "$*" >> {shlex.quote(str(tree.root / "calls"))}',
        first,
        f"cat {shlex.quote(str(printed))}",
        f"printf %s {shlex.quote(stderr)} >&2",
        f"exit {status}",
    )
    tree.add_tool(path, "\n".join(lines))


def calls(tree):
    log = tree.root / "calls"
    return log.read_text().splitlines() if log.exists() else []


def expected(name):
    return json.loads(corpus_file("expected.json").read_text())[name]


def assert_as_expected(snapshot, wanted):
    """Holds the devices that have a driver against an entry of expected.json, in any order."""
    driverless = {each.accelerator_id for each in snapshot.info.problems if each.code == "driver_missing"}
    found = [each for each in snapshot.info.accelerators if each.id not in driverless]
    assert len(found) == wanted["count"]
    assert all(each.vendor == wanted["vendor"] for each in found)
    for device in wanted["devices"]:
        facts = {key: value for key, value in device.items() if key != "carve_out_mib"}
        matching = [each for each in found if facts.items() <= _facts(each).items()]
        assert matching, f"no device has {facts} among {found}"
        assert matching[0].HasField("partition") == ("partition" in facts)
        found.remove(matching[0])
    if "driver_version" in wanted and wanted["count"]:
        [driver] = snapshot.info.drivers
        assert (driver.version or None) == wanted["driver_version"]
    assert not {"probe_failed", "probe_timeout"} & {each.code for each in snapshot.info.problems}


def faults(snapshot):
    """Each problem's code and accelerator, without those that every bare root has."""
    return [
        (each.code, each.accelerator_id or None)
        for each in snapshot.info.problems
        if each.code not in ("container_runtime_missing", "tool_missing")
    ]


def pids(snapshot):
    """For each accelerator its holders' pids, or None if its use is unknown."""
    known = {
        each.accelerator_id: [holder.pid for holder in each.holders] for each in snapshot.usage.accelerators
    }
    return [known.get(each.id) for each in snapshot.info.accelerators]


def results(snapshot):
    names = {1: "passed", 2: "failed", 3: "skipped"}
    return {check.name: names[check.result] for check in snapshot.health.checks}


def _facts(accelerator):
    return {field.name: value for field, value in accelerator.ListFields()}
