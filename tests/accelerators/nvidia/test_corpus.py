"""Real output, read in place. Each file is served as the answer to the command that printed it."""

import json
import re

import pytest

from gpufleet.common.v1 import accelerator_pb2
from gpufleet_accelerators.nvidia import fields, smi_text, smi_xml, xid_log
from tests.support.hosts import codes, detect
from tests.support.needs import corpus_file, corpus_names
from tests.support.nvidia_smi import UUID, serve

# The product reads only the head of the bare table.
NOT_READ = "inforom-warning-table.txt"


def each_file(pattern):
    names = [name for name in corpus_names(f"nvidia/smi/{pattern}") if NOT_READ not in name]
    return pytest.mark.parametrize("name", names)


def load(name):
    text = corpus_file(name).read_text()
    entry = json.loads(corpus_file("nvidia/smi/index.json").read_text())[name.removeprefix("nvidia/smi/")]
    return text, entry, entry["expected"]


def with_header(text, command):
    """The product asks for a header, which some of these commands left out."""
    asked = re.search(r"--query-gpu=(\S+)", command)[1]
    return f"{asked}\n{text}" if "noheader" in command else text


def faults(snapshot):
    return set(codes(snapshot)) - {"check_skipped", "container_runtime_missing", "mig_slices_unknown"}


def assert_expected(info, expected):
    gpus = [each for each in info.accelerators if not each.parent_id]
    gpus = [each for each in gpus if each.pci_address not in map(str.lower, expected.get("lost_bus_ids", []))]
    found = {
        "driver_version": info.drivers[0].version if info.drivers else None,
        "gpu_count": len(gpus),
        "product_names": [each.product for each in gpus],
        "memory_mib": [each.memory_mib or None for each in gpus],
    }
    known = {key: expected[key] for key in found if expected[key] is not None}
    assert {key: found[key] for key in known} == known


@each_file("csv/*.csv")
def test_query(tree, name):
    text, entry, expected = load(name)
    command = corpus_file(f"nvidia/smi/{entry['query_file']}").read_text()
    if "unknown-error-value" in name:
        # It has no column that the product asks for.
        [gpu], _ = smi_text.query(text, ["fan.speed"])
        assert gpu.text("fan.speed") is None
        return
    serve(tree, query=with_header(text, command))
    snapshot = detect(tree)
    assert_expected(snapshot.info, expected)
    assert faults(snapshot) == ({"gpu_needs_reset"} if "unhealthy_indexes" in expected else set())


@each_file("xml/*.xml")
def test_xml(tree, name):
    text, _, expected = load(name)
    serve(tree, q=text)
    snapshot = detect(tree)
    assert_expected(snapshot.info, expected)
    # The mock behind that file also gives the GPU that is not lost memory faults.
    mocked = {"gpu_lost", "ecc_uncorrectable", "row_remap_failed"}
    assert faults(snapshot) == (mocked if "one-lost-mock" in name else set())
    gpus, _ = smi_xml.parse(text)
    sizes = [[part.memory_mib for part in gpu.slices] for gpu in gpus if gpu.slices]
    assert sizes == expected.get("mig_memory_mib", [])


@each_file("list/*.txt")
def test_list(tree, name):
    text, _, expected = load(name)
    serve(tree, L=text)
    info = detect(tree).info
    assert_expected(info, expected)
    profiles = [
        [part.profile for part in info.accelerators if part.parent_id == gpu.id] for gpu in info.accelerators
    ]
    assert list(filter(None, profiles)) == expected.get("mig_profiles", [])


@each_file("topo/*.txt")
def test_topology(tree, name):
    text, _, expected = load(name)
    count = expected["gpu_count"]
    serve(tree, topo=text, query="\n".join(["index, uuid", *(f"{n}, GPU-{n}" for n in range(count))]))
    links = detect(tree).info.links
    types = [
        next(link.type for link in links if {f"GPU-{one}", f"GPU-{other}"} <= set(link.accelerator_ids))
        for one in range(count)
        for other in range(one)
    ]
    assert types.count(accelerator_pb2.LINK_TYPE_NVLINK) == expected["nvlink_pairs"]


@each_file("version/*.txt")
def test_version(name):
    text, _, expected = load(name)
    by_branch = {"590": "13.1", "591": "13.1", "595": "13.2", "610": "13.3"}
    assert smi_text.cuda_version(text) == by_branch[expected["driver_version"][:3]]


@each_file("errors/*.txt")
def test_errors(tree, name):
    text, entry, expected = load(name)
    if "--query-gpu" in entry["command"] and expected["gpu_count"]:
        text = with_header(text, entry["command"])
    tree.write("answer", text)
    tree.add_tool("usr/bin/nvidia-smi", f"cat {tree.root}/answer; exit {entry['exit_code'] or 1}")
    snapshot = detect(tree)
    assert_expected(snapshot.info, expected)
    code = {
        "driver-library-mismatch": "driver_library_mismatch",
        "gpu-lost": "gpu_lost",
        # Its row has no address for the warning to name.
        "inforom-warning": None,
        "access-blocked": "permission_denied",
    }.get(expected["condition"], "probe_failed")
    assert code in faults(snapshot) if code else not faults(snapshot)


@each_file("proc/*.txt")
def test_proc(tree, name):
    text, entry, expected = load(name)
    tree.write(entry["path"].lstrip("/").replace("*", "0"), text)
    if "module" in expected:
        tree.add_pci("0000:01:00.0", "10de:2330", driver="nvidia")
    info = detect(tree).info
    assert_expected(
        info, expected | {"driver_version": expected.get("l4t_version", expected["driver_version"])}
    )
    assert info.wsl == expected.get("wsl", False)
    if "module" in expected:
        assert info.drivers[0].open_module == (expected["module"] == "open")


@each_file("kernel/*.log")
def test_kernel_log(name):
    text, _, expected = load(name)
    xids = xid_log.parse(list(filter(xid_log.LINES.search, text.splitlines())))
    numbered = [each for each in xids if each.text]
    assert [[each.address[:-2], each.number] for each in numbered if not each.from_switch] == expected["xids"]
    assert [[each.address, each.number] for each in numbered if each.from_switch] == expected["sxids"]
    assert sorted({each.address for each in xids if each.number == 79}) == expected["fallen_off_bus"]


@each_file("csv/wide-*.csv")
def test_real_drivers_know_every_field_that_is_asked(name):
    text, _, _ = load(name)
    [gpu], _ = smi_text.query(text, fields.IDENTITY)
    assert gpu.raw.keys() >= {*fields.IDENTITY, *fields.DETAIL, *fields.RECENT}


def test_xml_supplies_the_health_that_a_query_lacks(tree):
    text, _, _ = load("nvidia/smi/xml/l40s-595.xml")
    address = re.search(r'<gpu id="(.*)"', text)[1]
    failed = text.replace("<remapped_row_failure>No", "<remapped_row_failure>Yes")
    serve(tree, q=failed, query=f"uuid, pci.bus_id\n{UUID}, {address}")
    snapshot = detect(tree)
    assert "row_remap_failed" in codes(snapshot)
    assert snapshot.info.drivers[0].cuda_version == "13.2"
