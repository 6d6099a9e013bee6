import json
import shutil

import pytest

from gpufleet.common.v1.accelerator_pb2 import LINK_TYPE_XGMI
from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_HEALTHY, HEALTH_STATUS_UNVERIFIED
from gpufleet.common.v1.problem_pb2 import SEVERITY_INFO
from gpufleet_accelerators.children import Output
from gpufleet_accelerators.machine import Machine
from gpufleet_sim.amd import KFD_NODES, MODELS, add_amd
from tests.support.hosts import codes, detect, problem
from tests.support.vendor_tools import add_tool, calls, faults, results

TOOL = "opt/rocm/bin/amd-smi"
ROCMINFO = """WSL environment detected.
*******
Agent 1
*******
  Name:                    Some Processor
  Device Type:             CPU
*******
Agent 2
*******
  Name:                    gfx1100
  Uuid:                    GPU-XX
  Marketing Name:          AMD Radeon RX 7900 XTX
  Device Type:             GPU
  Chip ID:                 29772(0x744c)
  Cacheline Size:          64(0x40)
  Pool Info:
    Pool 1
      Size:                    25100288(0x17f0000) KB
    Pool 2
      Size:                    64(0x40) KB
*** Done ***
"""


def static(*, bdf="0000:03:00.0", device="0x744c", product="AMD Radeon RX 7900 XTX", version="6.10.5"):
    entry = {
        "gpu": 0,
        "asic": {"market_name": product, "device_id": device},
        "bus": {"bdf": bdf},
        "vram": {"size": {"value": 24560, "unit": "MB"}},
        "driver": {"version": version},
    }
    return json.dumps([entry], indent=4)


def add_node(tree, number, bank_mib=None, **properties):
    lines = (f"{key} {value}" for key, value in {"simd_count": 64, **properties}.items())
    tree.write(f"{KFD_NODES}/{number}/properties", "\n".join(lines))
    if bank_mib:
        tree.write(f"{KFD_NODES}/{number}/mem_banks/0/properties", f"size_in_bytes {bank_mib << 20}")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("driver", ["6.12.12", None])
def test_a_simulated_host_is_healthy(tree, model, driver):
    tree.add_host("amd")
    add_amd(tree, model=model, count=2, driver=driver)
    snapshot = detect(tree)
    assert codes(snapshot) == []
    assert [(each.name, each.product) for each in snapshot.info.accelerators] == [
        (model, MODELS[model].product)
    ] * 2
    assert [(each.module, each.version or None) for each in snapshot.info.drivers] == [("amdgpu", driver)]
    assert results(snapshot) == ({"ras": "passed", "bad_pages": "passed"} if model.startswith("MI") else {})


def test_partitions_share_their_cards_address_and_health(tree):
    first, _ = add_amd(tree, count=2, partitions=4)
    tree.write(f"{first}/ras/umc_err_count", "ue: 1\nce: 0")
    gpus = detect(tree).info.accelerators
    assert [(each.pci_address[5:7], each.partition, each.allocatable) for each in gpus] == [
        (bus, partition, bus == "c1") for bus in ("c0", "c1") for partition in range(4)
    ]
    assert {(each.profile, each.nominal_memory_gb) for each in gpus} == {("QPX", 48)}
    assert (len({each.hardware_id for each in gpus}), len({each.board_id for each in gpus})) == (8, 2)


def test_splitting_a_card_loses_nothing(tree):
    add_amd(tree, count=1)
    before = detect(tree).info
    add_amd(tree, count=1, partitions=2)
    after = detect(tree, before)
    assert (len(after.info.accelerators), faults(after)) == (2, [])


@pytest.mark.parametrize("second_location", [0x0501, 1 << 28 | 0x0500, 0x0500])
def test_every_way_to_number_a_partition(tree, second_location):
    add_node(tree, 1, location_id=0x0500, drm_render_minor=128)
    add_node(tree, 2, location_id=second_location, drm_render_minor=129)
    gpus = detect(tree).info.accelerators
    assert [(each.pci_address, each.partition) for each in gpus] == [("0000:05:00.0", 0), ("0000:05:00.0", 1)]


def test_virtual_functions_are_not_partitions(tree):
    for function in range(2):
        folder = tree.add_pci(f"0000:05:02.{function}", "1002:7ff0", driver="amdgpu")
        tree.write(f"{folder}/physfn/vendor", "0x1002")
        tree.write(f"{folder}/unique_id", "abc")
        add_node(tree, function, location_id=0x0510 | function, drm_render_minor=128 + function)
    gpus = detect(tree).info.accelerators
    assert [(each.virtual, each.HasField("partition"), each.hardware_id) for each in gpus] == [
        (True, False, "")
    ] * 2


def test_xgmi_without_a_hive_id(tree):
    for number in (1, 2, 3):
        add_node(tree, number, location_id=number << 8, drm_render_minor=127 + number)
    tree.write(f"{KFD_NODES}/1/io_links/1/properties", "type 11\nnode_to 3")
    [link] = detect(tree).info.links
    assert (link.type, link.accelerator_ids) == (
        LINK_TYPE_XGMI,
        ["/dev/dri/renderD128", "/dev/dri/renderD130"],
    )


@pytest.mark.parametrize(
    "refusal", ['echo \'{"error": "Parameter is invalid.", "code": -2}\'; exit 0', "exit 2"]
)
def test_an_older_tool_is_asked_again_without_the_driver(tree, refusal):
    add_tool(tree, TOOL, static(version=None), first=f'case "$*" in *--driver*) {refusal};; esac')
    snapshot = detect(tree)
    assert ["--driver" in call for call in calls(tree)] == [True, False]
    assert ([each.name for each in snapshot.info.accelerators], faults(snapshot)) == (["RX7900XTX"], [])


@pytest.mark.parametrize(
    "version", ["6.8.0", "6.14.0-24-generic", "5.14.0-427.el9.x86_64", "Linuxversion6.8", "N/A"]
)
def test_a_kernel_release_is_no_driver_version(tree, version):
    tree.write("proc/sys/kernel/osrelease", version if version[0].isdigit() else "6.8.0")
    add_tool(tree, TOOL, static(version=version))
    [driver] = detect(tree).info.drivers
    assert not driver.HasField("version")


def test_the_render_node_comes_from_whatever_the_root_has(tree):
    add_tool(tree, TOOL, static())
    assert detect(tree).info.accelerators[0].id == "0000:03:00.0"
    tree.link("dev/dri/by-path/pci-0000:03:00.0-render", "dev/dri/renderD131")
    assert detect(tree).info.accelerators[0].id == "/dev/dri/renderD131"
    tree.write("sys/bus/pci/devices/0000:03:00.0/drm/renderD130/dev")
    assert detect(tree).info.accelerators[0].device_nodes == ["/dev/dri/renderD130"]


def test_an_entry_without_an_address_joins_its_card(tree):
    add_amd(tree, model="RX7900XTX", count=1)
    add_tool(tree, TOOL, static(bdf="N/A"))
    [gpu] = detect(tree).info.accelerators
    assert (gpu.pci_address, gpu.product) == ("0000:c0:00.0", "AMD Radeon RX 7900 XTX")


@pytest.mark.parametrize(
    ("device", "product", "name"),
    [
        ("0x7fff", "AMD Instinct MI999X OAM", "MI999X"),
        ("0x7fff", "AMD Radeon Graphics", ""),
        ("0x740c", "AMD INSTINCT MI250 (MCM) OAM AC MBA", "MI250"),
        ("0x744c", "Navi 31", "RX7900XT/7900XTX/7900GRE"),
        ("0x74a1", "AMD Instinct MI210", "MI300X"),
    ],
)
def test_the_tools_name_counts_only_where_the_ids_do_not_tell(tree, device, product, name):
    add_tool(tree, TOOL, static(device=device, product=product))
    [gpu] = detect(tree).info.accelerators
    assert (gpu.name, gpu.product, gpu.allocatable) == (name, product, True)


def test_libdrm_names_a_card_that_is_unknown_here(tree):
    tree.write(f"{tree.add_pci('0000:03:00.0', '1002:67df', driver='amdgpu')}/revision", "0xe7")
    tree.write("usr/share/libdrm/amdgpu.ids", "67DF,\tE3,\tAnother\n67DF,\tE7,\tAMD Radeon RX 580 Series")
    assert detect(tree).info.accelerators[0].name == "RX580"


@pytest.mark.parametrize(
    ("device", "computes"), [(0x74A0, True), (0x1586, True), (0x164E, False), (0x7FFF, False)]
)
def test_an_integrated_gpu_takes_work_only_if_it_is_made_to(tree, device, computes):
    folder = tree.add_pci("0000:03:00.0", f"1002:{device:04x}", driver="amdgpu")
    tree.write(f"{folder}/mem_info_vram_total", 512 << 20)
    tree.write(f"{folder}/mem_info_gtt_total", 32000 << 20)
    add_node(tree, 1, 32000, device_id=device, location_id=0x0300, drm_render_minor=128)
    [gpu] = detect(tree).info.accelerators
    assert (gpu.integrated, gpu.unified_memory, gpu.memory_mib, gpu.allocatable) == (
        True,
        True,
        32000,
        computes,
    )
    assert detect(tree, allow_integrated=True).info.accelerators[0].allocatable


def test_an_idle_integrated_gpu_without_a_driver_is_no_error(tree):
    tree.add_pci("0000:03:00.0", "1002:164e", class_code=0x030000)
    snapshot = detect(tree)
    assert problem(snapshot, "driver_missing").severity == SEVERITY_INFO
    assert snapshot.health.status == HEALTH_STATUS_HEALTHY


def test_a_card_that_may_sleep_is_not_woken(tree):
    [folder] = add_amd(tree, model="RX7900XTX", count=1)
    add_tool(tree, TOOL, static())
    tree.write(f"{folder}/power/control", "auto")
    assert ([each.name for each in detect(tree).info.accelerators], calls(tree)) == (["RX7900XTX"], [])


@pytest.mark.parametrize(
    ("attribute", "text", "code", "check", "usable"),
    [
        ("gfx_err_count", "ue: 2\nce: 0\nde: 0", "ecc_uncorrectable", "ras", False),
        (
            "gpu_vram_bad_pages",
            "0x01 : 0x1000 : R\n0x02 : 0x1000 : F",
            "page_retirement_failed",
            "bad_pages",
            False,
        ),
        ("gpu_vram_bad_pages", "0x02 : 0x1000 : P", "page_retirement_pending", "bad_pages", True),
    ],
)
def test_a_fault_concerns_one_card_and_clears_by_itself(tree, attribute, text, code, check, usable):
    _, second = add_amd(tree, count=2)
    tree.write(f"{second}/ras/{attribute}", text)
    sick = detect(tree)
    assert (faults(sick), results(sick)[check]) == ([(code, "/dev/dri/renderD136")], "failed")
    assert [each.allocatable for each in sick.info.accelerators] == [True, usable]
    add_amd(tree, count=2)
    assert detect(tree, sick.info).health.status == HEALTH_STATUS_HEALTHY


def test_corrected_errors_and_retired_pages_change_nothing(tree):
    [folder] = add_amd(tree, count=1)
    before = detect(tree).info
    tree.write(f"{folder}/ras/umc_err_count", "ue: 0\nce: 77")
    tree.write(f"{folder}/ras/gpu_vram_bad_pages", "0x01 : 0x1000 : R")
    assert detect(tree).info == before


def test_counters_that_cannot_be_read_do_not_pass(tree):
    first, second = add_amd(tree, count=2)
    tree.write(f"{first}/ras/umc_err_count", "Query currently inaccessible")
    snapshot = detect(tree)
    assert results(snapshot) == {"ras": "skipped", "bad_pages": "passed"}
    assert snapshot.health.status == HEALTH_STATUS_UNVERIFIED
    tree.write(f"{second}/ras/umc_err_count", "ue: 1\nce: 0")
    assert faults(detect(tree)) == [
        ("ecc_uncorrectable", "/dev/dri/renderD136"),
        ("check_skipped", "/dev/dri/renderD128"),
    ]


def test_a_card_that_kfd_refused_cannot_compute(tree):
    add_amd(tree, model="RX7900XTX", count=2)
    shutil.rmtree(tree.root / KFD_NODES / "3")
    assert faults(detect(tree)) == [("compute_unavailable", "/dev/dri/renderD129")]


def test_a_node_that_cannot_be_read_is_a_matter_of_permission(tree):
    add_amd(tree, model="RX7900XTX", count=2)
    (tree.root / KFD_NODES / "3/properties").unlink()
    snapshot = detect(tree)
    assert faults(snapshot) == [("permission_denied", "/dev/dri/renderD129")]
    assert snapshot.info.accelerators[1].memory_mib == 24560


@pytest.mark.parametrize(
    ("node", "concerned"), [("dev/kfd", None), ("dev/dri/renderD136", "/dev/dri/renderD136")]
)
def test_a_closed_device_node_is_reported_once(tree, monkeypatch, node, concerned):
    add_amd(tree, count=2)
    add_tool(tree, TOOL, stderr="User is missing the following required groups: render", status=1)
    # Root may open anything, so a file's mode would prove nothing.
    monkeypatch.setattr(Machine, "is_denied", lambda self, path, write: path == node)
    snapshot = detect(tree)
    assert faults(snapshot) == [("permission_denied", concerned)]
    assert node in problem(snapshot, "permission_denied").message


def test_wsl_shows_its_gpu_through_rocminfo(tree):
    tree.add_host("desktop", wsl=True)
    add_tool(tree, "opt/rocm/bin/rocminfo", ROCMINFO)
    add_tool(tree, TOOL, stderr="Driver not loaded", status=1)
    snapshot = detect(tree)
    [gpu], [driver] = snapshot.info.accelerators, snapshot.info.drivers
    assert (gpu.name, gpu.nominal_memory_gb, gpu.compute_capability, gpu.allocatable) == (
        "RX7900XTX",
        24,
        "gfx1100",
        True,
    )
    assert (driver.version, driver.module, codes(snapshot), len(calls(tree))) == ("", "", [], 1)


def test_wsl_asks_again_as_the_probe_user(tree, monkeypatch):
    def run(self, tool, *arguments, user=None):
        if tool == "rocminfo":
            return Output(tool, 0, ROCMINFO) if user == "ada" else Output(tool, 1)
        return None

    tree.add_host("desktop", wsl=True)
    monkeypatch.setattr(Machine, "run", run)
    assert codes(detect(tree)) == ["probe_failed"]
    assert [each.name for each in detect(tree, probe_user="ada").info.accelerators] == ["RX7900XTX"]
