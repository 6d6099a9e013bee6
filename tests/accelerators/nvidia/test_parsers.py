"""Properties of the parsers, on text that no tool has printed yet."""

from hypothesis import given
from hypothesis import strategies as st

from gpufleet_accelerators import pci
from gpufleet_accelerators.nvidia import fields, smi_text, smi_xml, start_failures, xid_log
from tests.support.nvidia_smi import UUID

products = st.from_regex(r"[A-Z][A-Za-z0-9 ,()-]{0,30}[0-9]", fullmatch=True)
warnings = st.lists(st.from_regex(r"WARNING: [a-z ]{0,20}(, [0-9]){0,8}", fullmatch=True), max_size=2)
fragments = ["GPU0", "GPU1", " X ", "NV4", "\t", "\n", ",", "0", "GPU 0: a (UUID: b)", "NUMA Affinity", "79"]
fragments += ["NVRM: Xid (PCI:", "0000:01:00", "): ", "NVRM: GPU ", "fallen off the bus", "[1.5]", "²"]
fragments += ["Link 0: ", "<inactive>", " RmInitAdapter failed", "BAR1 is 0M @ 0x0 (PCI:", ".0)"]
debris = st.lists(st.sampled_from(fragments) | st.text(max_size=3), max_size=30).map("".join)


@given(st.lists(products, min_size=1, max_size=3), warnings, st.booleans())
def test_rows_survive_commas_and_warnings(names, noise, has_header):
    lines = [*noise, ", ".join(fields.IDENTITY)] if has_header else []
    for index, name in enumerate(names):
        lines += [f"{index}, {UUID}, 00000000:0{index}:00.0, {name}, 1024 MiB, 570.1", *noise]
    gpus, damaged = smi_text.query("\n".join(lines), fields.IDENTITY)
    assert [(gpu.text(fields.PRODUCT), gpu.number(fields.MEMORY)) for gpu in gpus] == [
        (n, 1024) for n in names
    ]
    assert not damaged


@given(st.integers(1, 86))
def test_a_cut_row_is_never_read_as_other_values(length):
    row = f"0, {UUID}, 00000000:01:00.0, NVIDIA L4, 23034 MiB, 570.1"
    assert smi_text.query(row[: min(length, row.rindex(","))], fields.IDENTITY) == ([], True)


@given(debris)
def test_debris_gives_only_well_formed_facts(text):
    links, _ = smi_text.matrix(text)
    assert all(one < other for one, other in links)
    assert all(gpu.slices is not None for gpu in smi_text.listing(text))
    assert all(len(gpu.raw) <= 6 for gpu in smi_text.query(text, fields.IDENTITY)[0])
    assert all(pci.normal_address(xid.address) == xid.address for xid in xid_log.parse(text.splitlines()))
    assert all(pci.normal_address(each) == each for each in start_failures.parse(text.splitlines()))
    assert all(gpu.number(fields.NVLINKS_UP) is not None for gpu in smi_text.nvlinks(text))


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=18), max_size=4), warnings)
def test_nvlinks_are_counted_for_their_own_gpu(gpus, noise):
    lines = []
    for index, links in enumerate(gpus):
        lines += [f"GPU {index}: NVIDIA H100 (UUID: {UUID})", *noise]
        lines += [f"\t Link {n}: {'25 GB/s' if is_up else '<inactive>'}" for n, is_up in enumerate(links)]
    read = smi_text.nvlinks("\r\n".join(lines))
    counts = [(gpu.number(fields.NVLINKS_UP), gpu.number(fields.NVLINKS_DOWN) or 0) for gpu in read]
    assert counts == [(links.count(True), links.count(False)) for links in gpus]


@given(st.data())
def test_cut_xml_gives_whole_gpus_or_none(data):
    text = f"<nvidia_smi_log><gpu><uuid>{UUID}</uuid></gpu></nvidia_smi_log>"
    gpus, _ = smi_xml.parse(text[: data.draw(st.integers(0, len(text)))])
    assert [gpu.uuid for gpu in gpus] in ([], [UUID])


def test_xml_entities_are_not_expanded():
    text = '<!DOCTYPE a [<!ENTITY e "x">]><nvidia_smi_log><gpu><uuid>&e;</uuid></gpu></nvidia_smi_log>'
    assert smi_xml.parse(text) == ([], None)
