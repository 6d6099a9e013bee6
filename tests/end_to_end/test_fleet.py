"""Separate processes, as they are deployed."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import socket
import struct
import subprocess
import termios
import time
from pathlib import Path

import click
import httpx
import psutil

from gpufleet.client import Client
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.hosts import unpack
from tests.support.needs import corpus_file
from tests.support.nvidia_smi import serve
from tests.support.ports import free_address
from tests.support.vendor_tools import add_tool
from tests.support.waiting import until


def on_terminal(shell, *arguments):
    """The lines that a command prints on a terminal of 80 columns."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = {
        name: value for name, value in shell.environment.items() if name not in ("COLUMNS", "NO_COLOR")
    }
    with subprocess.Popen([shell.program, *arguments], env=environment, stdout=theirs):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output.decode().splitlines()


def test_real_output_of_each_vendor_reaches_the_table_and_the_gateway(shell, tmp_path):
    roots = {name: Tree(tmp_path / name) for name in ("amd", "cpu", "nvidia", "tt")}
    serve(roots["nvidia"], query=corpus_file("nvidia/smi/csv/wide-l40s-595.csv").read_text())
    unpack(roots["amd"], "amd/hosts/8x-mi300x.json")
    add_tool(roots["tt"], "usr/bin/tt-smi", corpus_file("tenstorrent/smi/4x-n300.json").read_bytes())
    roots["tt"].write("sys/module/tenstorrent/version", "2.8.0")
    shims = {name: shell.shim(tree.root) for name, tree in roots.items()}
    inventory = shell.inventory("--log-level", "debug")
    gateway = shell.start("gateway", "--listen", "127.0.0.1:0", "--log-level", "debug")
    for name, shim in shims.items():
        shell.run("host", "add", shim.address, "--name", name)
    until(lambda: "pending" not in shell.run("fleet").stdout)
    assert [line.split()[:5] for line in shell.run("fleet", "-v").stdout.splitlines()[1:]] == [
        ["amd", "default", "MI300X:192GB:8", "6.10.5", "online"],
        ["cpu", "default", "-", "-", "online"],
        ["nvidia", "default", "L40S:48GB:1", "595.80", "online"],
        ["tt", "default", "n300:24GB:4", "2.8.0", "online"],
    ]
    with httpx.Client(base_url=f"http://{gateway.address}", trust_env=False) as http:
        instances = http.get("/v1/instances").json()["instances"]
        token = (shell.state_dir / "admin.token").read_text().strip()
        headers = {"authorization": f"Bearer {token}", "x-request-id": "trace-1"}
        assert http.post("/v1/instances/cpu:acceptChanges", headers=headers).status_code == 400
    assert instances == shell.json("fleet")["instances"]
    assert [each.get("gpu_driver", {}).get("version") for each in instances] == [
        "6.10.5",
        None,
        "595.80",
        "2.8.0",
    ]
    assert instances[0]["info"]["accelerators"][1]["id"] == "/dev/dri/renderD136"
    for process in (gateway, inventory, *shims.values()):
        assert process.stop() == 0
        assert (process.logs[-1]["event"], token in process.stderr) == ("stopped", False)
    for process in (gateway, inventory, shims["cpu"]):
        assert "trace-1" in [log.get("request_id") for log in process.logs]


def test_what_was_acknowledged_survives_a_kill_and_a_watch_outlasts_it(shell, tree):
    add_nvidia(tree, count=1, driver="570.86.15")
    shim, inventory = shell.shim(tree.root, "--refresh", "0.1"), shell.inventory()
    added = shell.json("host", "add", shim.address, "--name", "a")
    watch = shell.start("fleet", "-v", "-w")
    watch.wait_for("570.86.15")
    inventory.stop(signal.SIGKILL)
    watch.wait_for("Trying again")
    add_nvidia(tree, count=1, driver="580.82.07")
    shell.inventory(listen=inventory.address)
    watch.wait_for("580.82.07")
    assert shell.json("host", "show", "a")["id"] == added["id"]
    assert watch.stop(signal.SIGINT) == 0


def test_a_log_that_cannot_be_written_stops_nothing(shell, tmp_path):
    address = shell.environment["GPUFLEET_SERVER"]
    with (
        Path("/dev/full").open("w") as full,
        subprocess.Popen(
            [shell.program, "inventory", "--listen", address], env=shell.environment, stderr=full
        ) as inventory,
    ):
        try:
            until(
                lambda: (
                    subprocess.run(
                        [shell.program, "fleet"], env=shell.environment, capture_output=True
                    ).returncode
                    == 0
                )
            )
            shell.run("host", "add", f"unix:{tmp_path}/a", "--name", "a")
            listing = subprocess.run(
                [shell.program, "fleet"], env=shell.environment, stdout=full, stderr=subprocess.PIPE
            )
            assert (listing.returncode, listing.stderr) == (1, b"Error: No space left on device.\n")
        finally:
            inventory.terminate()
    assert inventory.returncode == 0


def test_up_finds_its_host_again_after_the_state_folder_has_moved(shell, tree):
    tree.add_host("this-host")
    up = shell.up("--root", tree.root)
    assert "already added, as this-host" in shell.run("host", "add", up.places["Shim"], status=1).stderr
    assert up.stop(signal.SIGHUP) == 0
    shell.environment["GPUFLEET_STATE_DIR"] = str(shell.state_dir.rename(shell.folder / "moved"))
    shell.up("--root", tree.root)
    assert [(each["name"], each["status"]) for each in shell.json("fleet")["instances"]] == [
        ("this-host", "INSTANCE_STATUS_ONLINE")
    ]


def test_a_port_in_use_is_named(shell):
    address = shell.inventory().address
    for service in ("shim", "inventory", "gateway"):
        [line] = shell.run(service, "--listen", address, status=1).stderr.splitlines()
        assert f"{address}: the port is already in use" in line


def test_stopping_a_shim_kills_its_hung_tool(shell, tree, tmp_path):
    tree.add_tool(
        "usr/bin/nvidia-smi",
        f"echo $$ > {tmp_path}/pid.new; mv {tmp_path}/pid.new {tmp_path}/pid; exec sleep 100",
    )
    shim = shell.shim(tree.root)
    until((tmp_path / "pid").exists)
    tool = psutil.Process(int((tmp_path / "pid").read_text()))
    assert shim.stop() == 0
    until(lambda: not tool.is_running() or tool.status() == psutil.STATUS_ZOMBIE)


def test_the_demo(shell, tree):
    tree.add_host("this-host")
    up = shell.up("--demo", "--root", tree.root)
    assert re.search(r"(?m)^this-host +default +- +- +online +healthy$", up.stdout)
    instances = {each["name"]: each for each in shell.json("fleet")["instances"]}
    assert not instances.pop("this-host")["simulated"]
    assert len(instances) >= 12 and all(each["simulated"] for each in instances.values())
    assert len({each["gpu_driver"]["vendor"] for each in instances.values() if "gpu_driver" in each}) == 4
    assert (instances["sim-old"]["status"], "info" in instances["sim-old"]) == (
        "INSTANCE_STATUS_ONLINE",
        False,
    )
    assert instances["sim-t4"]["status"] == "INSTANCE_STATUS_UNREACHABLE"
    assert instances["sim-t4"]["gpu_driver"]["version"]
    history = [each["kind"] for each in shell.json("events", "--host", "sim-h200")["events"]]
    assert history == ["host_added", "driver_changed", "allocated", "released"]
    assert "\x1b" not in shell.run("fleet", "-v").stdout
    table = on_terminal(shell, "fleet", "-v")
    assert (len(table), "\x1b" in table[1]) == (len(instances) + 2, True)
    assert [line for line in table if "sim-l40s" in line and "unhealthy" in line]
    for lines in (table, *(on_terminal(shell, "host", "show", name) for name in ("sim-h100-2", "sim-a100"))):
        too_long = [line for line in map(click.unstyle, lines) if len(line) > 80 and "unix:" not in line]
        assert too_long == []
    up.stop(signal.SIGKILL)
    again = shell.up("--root", tree.root)
    assert [each["name"] for each in shell.json("fleet")["instances"]] == ["this-host"]
    assert (again.stop(), list(shell.folder.glob("gpufleet-sim-*"))) == (0, [])


def test_simulated_hosts_are_distinct_and_leave_with_their_simulation(shell):
    with Client(shell.inventory().address) as client, socket.create_server(("127.0.0.1", 0)) as engine:
        shell.environment["DOCKER_HOST"] = f"tcp://127.0.0.1:{engine.getsockname()[1]}"
        simulations = []
        for count in (7, 2):
            simulations.append(shell.start("simulate", "--hosts", count))
            simulations[-1].wait_for("Simulating")
        until(lambda: sum(each.info.simulated for each in client.list_instances()) == 9)
        ids = {gpu.hardware_id for each in client.list_instances() for gpu in each.info.accelerators}
        assert len(ids) == 9 * 8
        assert not select.select([engine], [], [], 0)[0], "a simulated shim called the machine's Docker"
        for _impatient in range(20):
            simulations[0].popen.send_signal(signal.SIGINT)
            time.sleep(0.005)
        simulations[0].popen.wait()
        assert [each.name for each in client.list_instances()] == ["sim-00008", "sim-00009"]


def test_a_simulation_needs_an_inventory(shell):
    assert (
        "nothing listens" in shell.run("simulate", "--hosts", 1, "--server", free_address(), status=1).stderr
    )


def test_wsl_shows_its_gpu_with_a_bare_path(shell, tree):
    tree.add_host("pc", wsl=True)
    add_nvidia(tree, model="RTX4090", count=1, driver="581.29", wsl=True)
    info = shell.json("detect", "--root", tree.root, PATH="")
    assert (info["wsl"], info["accelerators"][0]["name"], info["drivers"][0]["version"]) == (
        True,
        "RTX4090",
        "581.29",
    )
    assert not shell.state_dir.exists()
