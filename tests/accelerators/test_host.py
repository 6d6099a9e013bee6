import os
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.common.v1.health_pb2 import HEALTH_STATUS_HEALTHY
from tests.support.devices import add_network
from tests.support.hosts import detect


def test_a_host_with_no_accelerator_is_an_ordinary_host(tree):
    tree.add_host("cpu-1", cpus=12, memory_gib=64)
    tree.add_pci("0000:03:00.0", "1a03:2000", class_code=0x030000, driver="ast")
    snapshot = detect(tree)
    info = snapshot.info
    assert (info.hostname, info.cpu_count, info.memory_mib, info.architecture) == (
        "cpu-1",
        12,
        65536,
        "x86_64",
    )
    assert (info.os, info.kernel, len(info.boot_id)) == ("Ubuntu 24.04.3 LTS", "6.8.0-79-generic", 36)
    assert not (info.accelerators or info.drivers or info.problems or info.wsl)
    assert snapshot.health.status == HEALTH_STATUS_HEALTHY


def test_what_a_root_does_not_tell_is_not_taken_from_this_machine(tree):
    known = {field.name for field, _ in detect(tree).info.ListFields()}
    assert known == {"shim_version", "architecture", "disk_mib"}


def test_a_root_ignores_tools_on_the_path(tree, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert not detect(tree).info.problems
    assert not (tmp_path / "ran").exists()


def test_the_disk_is_right_before_the_state_folder_exists(tree, tmp_path):
    state_dir = tmp_path / "not" / "yet"
    assert detect(tree, state_dir=state_dir).info.disk_mib == shutil.disk_usage(tmp_path).total // 2**20
    assert not state_dir.parent.exists()


def test_offline_cpus_are_not_counted(tree):
    tree.write("sys/devices/system/cpu/online", "0-3,6,8-9")
    assert detect(tree).info.cpu_count == 7


def test_an_absolute_link_stays_beneath_the_root(tree):
    tree.write("usr/lib/os-release", 'PRETTY_NAME="Beneath 1"')
    (tree.root / "etc").mkdir()
    (tree.root / "etc/os-release").symlink_to("/usr/lib/os-release")
    assert detect(tree).info.os == "Beneath 1"


def test_loops_pipes_and_endless_files_do_not_stall_detection(tree):
    tree.add_host("odd")
    for path in ("proc/meminfo", "proc/cpuinfo", "etc/os-release"):
        (tree.root / path).unlink()
    os.mkfifo(tree.root / "proc/meminfo")
    (tree.root / "proc/cpuinfo").symlink_to("/dev/zero")
    (tree.root / "etc/os-release").symlink_to("os-release")
    info = detect(tree).info
    assert (info.hostname, info.HasField("memory_mib"), info.HasField("os")) == ("odd", False, False)


def test_only_the_hosts_own_addresses_are_listed(tree):
    add_network(
        tree,
        ("lo", "127.0.0.1", 8),
        ("eno1", "172.20.1.5", 20),
        ("eno2", "169.254.3.4", 16),
        ("docker0", "172.17.0.1", 16),
        ("br-0123456789ab", "172.18.0.1", 16),
        ("br0", "10.0.0.7", 24),
    )
    tree.write(
        "proc/net/if_inet6",
        f"{1:032x} 01 80 10 80 lo\nfe80{5:028x} 02 40 20 80 eno1\n"
        f"20010db8{7:024x} 02 40 00 00 eno1\n20010db8{8:024x} 02 40 00 01 eno1",
    )
    assert detect(tree).info.addresses == ["10.0.0.7", "172.20.1.5", "2001:db8::7"]


def test_a_mounted_host_has_its_own_addresses_and_not_the_containers(tree):
    add_network(tree, ("eno1", "10.0.0.7", 24), folder="proc/1/net")
    add_network(tree, ("eth0", "172.18.0.5", 16))
    assert detect(tree).info.addresses == ["10.0.0.7"]


@pytest.mark.parametrize(
    ("address", "length", "expected"),
    [("172.27.113.9", 20, []), ("192.168.176.2", 20, []), ("192.168.1.50", 24, ["192.168.1.50"])],
    ids=["nat", "second nat", "mirrored"],
)
def test_wsl_keeps_its_internal_addresses_to_itself(tree, address, length, expected):
    tree.add_host("pc", wsl=True)
    add_network(tree, ("lo", "10.255.255.254", 32), ("eth0", address, length), ("eth1", "169.254.73.152", 30))
    info = detect(tree).info
    assert (info.wsl, info.addresses) == (True, expected)


FILES = [
    "proc/sys/kernel/hostname",
    "proc/meminfo",
    "proc/cpuinfo",
    "proc/version",
    "proc/net/fib_trie",
    "proc/net/route",
    "proc/net/if_inet6",
    "sys/devices/system/cpu/online",
    "etc/os-release",
]
PIECES = [
    b"MemTotal:",
    b" kB",
    b"9" * 11,
    b"0-",
    b"7",
    b",",
    b"\n",
    b"\t",
    b" ",
    b"\xff",
    b"\0",
    b"\x1b[2J",
    b"=",
]
PIECES += [b"PRETTY_NAME=", b"|-- 1.2.3.4\n /32 host LOCAL", b"FF00FF00", b"model name:", "²".encode()]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=st.lists(st.sampled_from(PIECES), max_size=20).map(b"".join))
def test_any_bytes_in_the_hosts_files_give_printable_facts(tree, content):
    for path in FILES:
        tree.write(path)
        (tree.root / path).write_bytes(content)
    info = detect(tree).info
    assert all(value.isprintable() for _, value in info.ListFields() if isinstance(value, str))
    assert all(value for _, value in info.ListFields())
