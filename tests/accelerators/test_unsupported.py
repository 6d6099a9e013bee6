import pytest
from click.testing import CliRunner

from gpufleet_cli.main import cli
from gpufleet_sim.nvidia import add_nvidia
from tests.support.hosts import detect, found


@pytest.mark.parametrize(
    ("pci_id", "class_code", "is_listed"),
    [
        pytest.param("19e5:d500", 0x120000, True, id="Ascend 310"),
        pytest.param("cabc:0370", 0x0B4000, True, id="Cambricon"),
        pytest.param("9999:4000", 0x038000, True, id="other display"),
        pytest.param("1ed5:0301", 0x030000, True, id="Moore Threads"),
        pytest.param("19e5:1711", 0x030000, False, id="Huawei's BMC"),
        pytest.param("19e5:a250", 0x120000, False, id="Kunpeng's compression"),
        pytest.param("1a03:2000", 0x038000, False, id="ASPEED"),
        pytest.param("15b3:1021", 0x020700, False, id="InfiniBand"),
    ],
)
def test_another_vendors_device_beside_a_gpu(tree, pci_id, class_code, is_listed):
    tree.add_host("a")
    add_nvidia(tree, count=1)
    tree.add_pci("0000:c1:00.0", pci_id, class_code=class_code)
    snapshot = detect(tree)
    assert found(snapshot) == [("accelerator_unsupported", 1)] * is_listed
    kinds = [(each.allocatable, each.unsupported) for each in snapshot.info.accelerators]
    assert kinds == [(True, False)] + [(False, True)] * is_listed


@pytest.mark.parametrize("command", ["detect", "doctor"])
def test_its_host_is_never_said_to_have_none(tree, tmp_path, command):
    tree.add_host("a")
    tree.add_pci("0000:c1:00.0", "19e5:d802", class_code=0x120000)
    result = CliRunner().invoke(cli, [command, "--root", str(tree.root), "--state-dir", str(tmp_path)])
    assert (result.exit_code, "19e5:d802" in result.output) == (0, True)
    assert "no accelerators" not in result.output.lower()
