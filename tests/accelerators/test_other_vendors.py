"""What holds for AMD, Tenstorrent, Intel, Google and AWS alike."""

import json
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet_accelerators import neuron, tenstorrent, values
from gpufleet_accelerators.amd import smi, wsl
from gpufleet_accelerators.intel import hl_smi
from gpufleet_sim.amd import add_amd
from gpufleet_sim.gaudi import add_gaudi
from gpufleet_sim.tenstorrent import add_tenstorrent
from tests.support.hosts import codes, detect, problem
from tests.support.vendor_tools import add_tool, calls, faults

TOOLS = {
    "opt/rocm/bin/amd-smi": add_amd,
    "usr/local/bin/tt-smi": add_tenstorrent,
    "usr/bin/hl-smi": add_gaudi,
}
CARDS = {
    "1002:74a1": "MI300X",
    "1e52:b140": "blackhole",
    "1da3:1020": "Gaudi2",
    "8086:e20b": "ArcB580",
    "1d0f:7164": "Trainium",
}
JSON_KEYS = st.sampled_from(
    [
        *("gpu", "market_name", "device_id", "rev_id", "asic_serial", "bdf", "size", "value", "unit"),
        *("version", "board_type", "board_id", "bus_id", "ASIC_ID_HIGH", "ASIC_ID_LOW", "Driver"),
        *("memory_size", "neuron_device"),
    ]
)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["N/A", "\ud800", "03:00.1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(JSON_KEYS, inner, max_size=6),
    max_leaves=8,
)


@pytest.fixture(params=TOOLS)
def tool(request, tree):
    """The path of one vendor's tool, on a host with two of its cards."""
    TOOLS[request.param](tree, count=2)
    return request.param


def printed_by(tree, tool):
    return subprocess.run([tree.root / tool], capture_output=True, check=True).stdout


def usable(snapshot):
    return sum(each.allocatable for each in snapshot.info.accelerators)


def test_a_mixed_host_has_every_vendor_and_a_driver_for_each(tree):
    tree.add_host("mixed")
    for add in TOOLS.values():
        add(tree, count=2)
    tree.add_pci("0000:00:04.0", "1ae0:0063", class_code=0xFF0000, driver="vfio-pci")
    tree.add_pci("0000:00:1f.0", "1d0f:7064", class_code=0x088000, driver="neuron-driver")
    add_tool(tree, "usr/local/bin/tt-smi", "nonsense")
    snapshot = detect(tree)
    assert (usable(snapshot), len({each.id for each in snapshot.info.accelerators})) == (8, 8)
    assert [each.vendor for each in snapshot.info.drivers] == ["amd", "aws", "google", "intel", "tenstorrent"]
    assert problem(snapshot, "probe_failed").vendor == "tenstorrent"


def test_a_cpu_host_has_no_accelerator_whatever_its_vendors_and_tools(tree):
    bystanders = {
        "1002:515e": (0x030000, "radeon"),
        "1002:ab30": (0x040300, "snd_hda_intel"),
        "1002:1478": (0x060400, "pcieport"),
        "1a03:2000": (0x030000, "ast"),
        "8086:7d1d": (0x120000, "intel_vpu"),
        "8086:1593": (0x020000, "vfio-pci"),
        "1ae0:001f": (0x010802, "nvme"),
        "1ae0:0042": (0x020000, "gve"),
        "1d0f:1111": (0x030000, None),
        "1d0f:ec20": (0x020000, "ena"),
    }
    for bus, (pci_id, (class_code, driver)) in enumerate(bystanders.items()):
        tree.add_pci(f"0000:{bus:02x}:00.0", pci_id, class_code=class_code, driver=driver)
    complaints = ("driver not initialized", "No Tenstorrent devices detected!", "no AIPs available")
    for path, complaint in zip(TOOLS, complaints, strict=True):
        add_tool(tree, path, complaint, status=1)
    info = detect(tree).info
    assert (info.accelerators, info.drivers, info.problems) == ([], [], [])


@pytest.mark.parametrize("pci_id", CARDS)
@pytest.mark.parametrize(("driver", "code"), [(None, "driver_missing"), ("vfio-pci", "gpu_passthrough")])
def test_a_card_without_its_driver_is_listed_with_the_reason(tree, pci_id, driver, code):
    tree.add_pci("0000:03:00.0", pci_id, class_code=0x120000, driver=driver)
    own_tool = {"1002": "amd-smi", "1e52": "tt-smi", "1da3": "hl-smi"}.get(pci_id[:4], "neuron-ls")
    add_tool(tree, f"usr/bin/{own_tool}", "it went wrong", status=1)
    snapshot = detect(tree)
    assert [(each.name, each.allocatable) for each in snapshot.info.accelerators] == [(CARDS[pci_id], False)]
    assert (faults(snapshot), snapshot.info.drivers) == ([(code, "0000:03:00.0")], [])
    assert problem(snapshot, code).cause
    assert "`sudo " in problem(snapshot, code).fix


@pytest.mark.parametrize(
    "spoil",
    [
        lambda output: b"",
        lambda output: b"\xff\xfe\x00 nonsense, and more",
        lambda output: output[: len(output) * 4 // 5],
        lambda output: b'{"a":' * 50_000,
        lambda output: b"x" * 9 * 2**20,
    ],
    ids=["empty", "binary", "truncated", "deep", "huge"],
)
def test_bad_output_leaves_the_kernels_facts(tree, tool, spoil):
    before = detect(tree).info
    add_tool(tree, tool, spoil(printed_by(tree, tool)))
    snapshot = detect(tree, before)
    assert (faults(snapshot), usable(snapshot)) == ([("probe_failed", None)], 2)
    assert [each.id for each in snapshot.info.accelerators] == [each.id for each in before.accelerators]
    assert len(calls(tree)) <= 2


def test_warnings_around_the_output_change_nothing(tree, tool):
    before = detect(tree).info
    add_tool(
        tree, tool, b"[WARN] {odd}, caf\xe9 []\n" + printed_by(tree, tool) + b"[done]\n", stderr="a warning"
    )
    assert detect(tree).info == before


def test_good_rows_beside_a_failure_are_used(tree, tool):
    before = detect(tree).info
    add_tool(tree, tool, printed_by(tree, tool), stderr="one sensor failed", status=3)
    snapshot = detect(tree)
    assert snapshot.info.accelerators == before.accelerators
    assert problem(snapshot, "probe_failed").message.endswith("status 3: one sensor failed")


def test_a_failures_message_holds_no_time_and_no_reading(tree, tool):
    def message(second):
        add_tool(
            tree, tool, f'{{"power": {second}', stderr=f"2025-01-02 03:04:0{second}.123 broken", status=1
        )
        return problem(detect(tree), "probe_failed").message

    assert message(1) == message(2)


def test_a_tool_that_hangs_is_not_run_again(tree, tool):
    add_tool(tree, tool, first="exec sleep 60")
    snapshot = detect(tree, tool_seconds=0.3)
    assert (faults(snapshot), usable(snapshot)) == ([("probe_timeout", None)], 2)
    assert len(calls(tree)) <= 1


def test_a_missing_tool_leaves_the_cards_and_the_driver(tree, tool):
    tree.add_host("bare")
    (tree.root / tool).unlink()
    snapshot = detect(tree)
    assert (codes(snapshot), usable(snapshot)) == (["tool_missing"], 2)
    assert snapshot.info.drivers[0].version


def test_no_file_that_vanishes_or_holds_nonsense_crashes_a_probe(tree):
    for add in TOOLS.values():
        add(tree, count=1, tool=False)
    for path in [path for path in (tree.root / "sys").rglob("*") if path.is_file() and not path.is_symlink()]:
        content = path.read_bytes()
        for nonsense in (b"\xff\x00", b"-1", b"9" * 30):
            path.write_bytes(nonsense)
            assert "probe_failed" not in codes(detect(tree)), path
        path.unlink()
        assert "probe_failed" not in codes(detect(tree)), path
        path.write_bytes(content)


@given(st.dictionaries(JSON_KEYS, JSON_VALUES, min_size=1), JSON_VALUES)
@settings(max_examples=50, suppress_health_check=[HealthCheck.too_slow])
def test_any_json_in_any_field_gives_a_record_that_can_be_sent(fields, other):
    entry = {**fields, "asic": fields, "board_info": fields}
    entry |= dict.fromkeys(("bus", "vram", "driver", "smbus_telem"), other)
    listings = [
        smi.parse(json.dumps([entry])),
        tenstorrent.parse(json.dumps({"device_info": [entry], "host_info": fields})),
        neuron.parse(json.dumps([entry])),
    ]
    assert len(listings[0].accelerators) == 1
    for each in (each for listing in listings if listing for each in listing.accelerators):
        assert each.FromString(each.SerializeToString()) == each
        assert each.memory_mib or not each.HasField("memory_mib")


@given(
    st.lists(st.text(max_size=8) | st.sampled_from([", ", "\n", "index", "name", "HL-225", "7", "Agent 1\n"]))
)
def test_no_text_gives_more_devices_than_it_has_lines(pieces):
    output = "".join(pieces)
    for parse in (smi.parse, tenstorrent.parse, hl_smi.parse, wsl.parse, neuron.parse):
        listing = parse(output)
        assert listing is None or len(listing.accelerators) <= len(output.splitlines())


@given(st.text(st.characters(exclude_characters='"]')), st.integers(0, 100))
def test_json_is_found_after_any_warning_and_never_in_pieces(warning, cut):
    document = [{"gpu": {"size": 1}}, {"gpu": {"size": 2}}]
    output = json.dumps(document, indent=2)
    assert list(values.json_documents(f"{warning}\nend\n{output}\n{warning}")) == [document]
    assert list(values.json_documents(output[: cut % len(output)])) == []


@pytest.mark.parametrize("pci_id", ["10de:3fff", "1002:74a1"])
@pytest.mark.parametrize("driver", ["vfio-pci", "pci-stub", "pciback", "nvgrace_gpu_vfio_pci"])
def test_a_card_that_is_held_for_a_guest_names_its_holder(tree, pci_id, driver):
    tree.add_pci("0000:03:00.0", pci_id, class_code=0x120000, driver=driver)
    assert f"bound to {driver}," in problem(detect(tree), "gpu_passthrough").message


@pytest.mark.parametrize(
    ("pci_id", "entry", "name"),
    [
        ("1002:7fff", "Aldebaran/Next [Instinct MI455X]", "MI455X"),
        ("8086:e2ff", "Celestial G31 [Arc C770]", "ArcC770"),
        ("1da3:1080", "Gaudi4 AI Training Accelerator", "Gaudi4"),
        ("10de:3fff", "GR100 [R200 SXM 288GB]", "R200"),
        ("10de:3fff", "GR100", "GR100"),
        ("10de:3fff", "GR106M [GeForce RTX 6060 Mobile / Max-Q]", ""),
    ],
)
def test_a_new_card_is_named_from_the_hosts_pci_list(tree, pci_id, entry, name):
    vendor, device = pci_id.split(":")
    tree.add_pci("0000:03:00.0", pci_id, class_code=0x120000 if vendor == "1da3" else 0x030000)
    lines = ["#", "0001  Other", f"\t{device}  Wrong", f"{vendor}  Maker", f"\t{device}  {entry}"]
    tree.write("usr/share/hwdata/pci.ids", "\n".join(lines))
    assert [each.name for each in detect(tree).info.accelerators] == [name]
