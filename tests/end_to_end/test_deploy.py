"""`run`, `deploy`, `ps`, `logs` and `down`, as a user types them."""

import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess

import pytest

from tests.support import projects
from tests.support.projects import compose, simulated_root
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("deploy-commands")
engines, fleet = projects.engines, projects.fleet

CUDA = "nvidia/cuda:12.8.1-base-ubuntu24.04"
ONE_MACHINE = f"""
services:
  nvidia:
    image: {CUDA}
    command: tail -f /dev/null
    x-machines: [ gpu-server ]
    gpus: all
"""


def on_a_terminal(shell, *arguments, typed=b""):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = shell.environment | {"COLUMNS": "80", "NO_COLOR": "1"}
    with subprocess.Popen([shell.program, *arguments], env=environment, cwd=shell.folder, **streams):
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")


def test_a_file_for_one_machine_runs_as_it_stands_and_no_secret_is_kept(shell, engines):
    engine = engines["a"]
    engine.import_image(CUDA)
    shell.environment |= {"DOCKER_CONFIG": str(shell.folder / "docker"), "GPUFLEET_LOG_LEVEL": "debug"}
    shell.inventory()
    assert shell.shim(simulated_root(shell.folder, "gpu-server", 2).root, "--docker-host", engine.url).address
    host = shell.json("host", "add", f"unix:{shell.folder}/shim-gpu-server/shim.sock")
    (shell.folder / "compose.yaml").write_text(ONE_MACHINE)
    deploy = ("deploy", "-f", "compose.yaml", "-p", "app")
    try:
        planned = shell.run(*deploy, "--dry-run").stdout
        assert planned.splitlines()[2].split()[:4] == ["create", "app-nvidia-1", "gpu-server", "2"]
        assert "Pass -y" in shell.run(*deploy, status=1).stderr
        assert engine.names() == []
        [container] = shell.json(*deploy, "-y")["containers"]
        ids = [each["id"] for each in host["info"]["accelerators"]]
        [request] = engine.inspect(container["id"])["HostConfig"]["DeviceRequests"]
        assert (container["state"], container["accelerator_ids"], request["DeviceIDs"]) == (
            "running",
            ids,
            ids,
        )
        assert shell.run(*deploy).stdout == "app is up to date.\n"
        assert "2/2 busy" in shell.run("fleet").stdout

        (shell.folder / "secret.yaml").write_text(compose(x="environment: [TOKEN], volumes: [/tmp:/in]"))
        said = [
            shell.run("deploy", "-f", "secret.yaml", "-p", "hush", "-y", "-o", "json", TOKEN=secret).stdout
            for secret in ("hunter2-old", "hunter2-new")
        ]
        assert "TOKEN=hunter2-new" in engine.inspect("hush-x-1")["Config"]["Env"]
        said += [shell.run("fleet", "-o", "json").stdout]
        kept = [path.read_bytes() for path in shell.folder.rglob("*") if path.is_file()]
        assert not [each for each in (*map(str.encode, said), *kept) if b"hunter2" in each]
    finally:
        engine.clear()


async def test_run_gives_the_containers_output_and_status_and_only_its_own_gpus(fleet):
    await fleet.host("a")
    await asyncio.to_thread(fleet.engines["a"].import_image, "greedy", "ENV NVIDIA_VISIBLE_DEVICES=all")
    first, second = [each.id for each in (await fleet.inventory.get("a")).info.accelerators]
    script = "echo $NVIDIA_VISIBLE_DEVICES $A $B $PWD $0; echo oops >&2; exit 7"
    flags = ("--gpu-id", "1", "-e", "A=1", "-e", "B", "-w", "/tmp")
    done = await fleet.run("run", *flags, "greedy", "sh", "-c", script, "--gpu", status=7, B="2")
    assert (done.stdout, done.stderr) == (f"{second} 1 2 /tmp --gpu\n", "oops\n")
    assert await fleet.is_empty()
    assert await fleet.containers() == {}
    for _ in range(2):
        plain = (await fleet.run("run", "--name", "again", "--entrypoint", "env", "greedy")).stdout
        assert [each for each in ("PATH=", "=all", first, second) if each in plain] == ["PATH="]


async def test_a_detached_container_is_listed_read_and_removed(fleet):
    await fleet.host("a")
    (fleet.shell.folder / "in").mkdir()
    (fleet.shell.folder / "in/text").write_bytes(b"one\n\x1b[31mtwo\x1b]0;title\x07\n")
    flags = ("--gpu", "all", "--name", "job", "-v", "./in:/in:ro", "-p", "8080:80", "--shm-size", "1g")
    started = await fleet.run(
        "run", "-d", *flags, "busybox", "sh", "-c", "trap exit TERM; cat /in/text; sleep 600 & wait"
    )
    made = fleet.engines["a"].inspect("job")
    assert started.stdout == f"job {made['Id'][:12]}\n"
    assert made["HostConfig"]["ShmSize"] == 2**30
    assert made["HostConfig"]["PortBindings"]["80/tcp"][0]["HostPort"] == "8080"
    assert (await fleet.run("ps")).stdout.split()[7:-1] == ["job", "job", "a", "2", "running", "busybox"]
    assert (await fleet.json("offer"))["offers"] == []
    assert (await fleet.run("logs", "--tail", "1", "job")).stdout == "\x1b[31mtwo\x1b]0;title\x07\n"
    shown = await asyncio.to_thread(on_a_terminal, fleet.shell, "logs", "job")
    assert shown == "one\ntwo\ufffd]0;title\ufffd\n"
    refused = await asyncio.to_thread(on_a_terminal, fleet.shell, "down", "job", typed=b"n\n")
    assert ("remove  job" in refused, fleet.engines["a"].names()) == (True, ["job"])
    assert "Removed job on a." in await asyncio.to_thread(
        on_a_terminal, fleet.shell, "down", "job", typed=b"y\n"
    )
    assert await fleet.is_empty()
    assert "No project named job" in (await fleet.run("down", "job")).stdout


async def test_ctrl_c_or_a_closed_pipe_stops_and_removes_the_container(fleet):
    await fleet.host("a")
    script = "trap exit TERM; echo ready; sleep 600 & wait"
    process = fleet.shell.start("run", "--gpu", "1", "busybox", "sh", "-c", script)
    await eventually(lambda: process.stdout == "ready\n")
    assert await asyncio.to_thread(process.stop, signal.SIGINT) == 130
    assert await fleet.is_empty()
    pipeline = f"{fleet.shell.program} run --gpu 1 busybox sh -c 'trap exit TERM; yes & wait' | head -n 1"
    piped = await asyncio.to_thread(
        subprocess.check_output, ["sh", "-c", pipeline], env=fleet.shell.environment
    )
    assert (piped, await fleet.is_empty()) == (b"y\n", True)


async def test_deploy_asks_and_logs_name_each_container(fleet):
    await fleet.host("a")
    fleet.file(compose(web="depends_on: [model]", model="gpus: all"))
    shown = await asyncio.to_thread(on_a_terminal, fleet.shell, "deploy", typed=b"y\n")
    assert (shown.count("Plan for the project app"), "Deploy app?" in shown) == (1, True)
    assert shown.index("Created app-model-1 on a.") < shown.index("Created app-web-1 on a.")
    assert max(map(len, shown.splitlines())) <= 80
    following = fleet.shell.start("logs", "-f", "app")
    await eventually(
        lambda: sorted(following.stdout.splitlines()) == ["app-model-1 | hi", "app-web-1   | hi"]
    )
    line = json.loads((await fleet.run("logs", "-o", "json", "app", "web")).stdout)
    assert line == {"log": {"container": "app-web-1", "stderr": False, "data": "aGkK"}}
    await fleet.call("remove_project", "app")
    assert await asyncio.to_thread(following.popen.wait, 60) == 0


async def test_bad_input_is_explained_and_leaves_nothing_behind(fleet):
    await fleet.host("gpu-server", docker_host=fleet.engines["a"].url)
    taken = await fleet.call("allocate", "1", owner="ada")
    bomb = "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    files = {
        compose(x="x-gpu: '2'"): "ada",
        compose(x="x-machines: gpu-servr"): "Did you mean gpu-server?",
        compose(x="gpus: [{count: 1, device_ids: ['0']}]"): "device_ids",
        compose(x="x-gpu: '1'") + "  y: {image: absent, pull_policy: never}": "absent",
        f"x-0: &a0 [a]\n{bomb}{compose(x='labels: *a12')}": "compose.yaml",
    }
    for text, why in files.items():
        assert why in (await fleet.run("deploy", "-y", "-f", fleet.file(text), status=1)).stderr
    commands = [
        (("run", "--gpu-id", "GPU-0000", "busybox"), 1, "GPU-0000"),
        (("run", "--gpu", "1", "127.0.0.1:1/absent"), 1, "Cannot pull 127.0.0.1:1/absent"),
        (("run", "--gpu", "1", "busybox", "/absent"), 1, "/absent"),
        (("run", "--gpu", "2xH100", "busybox"), 2, "Write H100:2"),
        (("run", "-p", "80:http", "busybox"), 2, "a port such as"),
        (("logs", "absent"), 1, "gpufleet ps"),
    ]
    for arguments, status, why in commands:
        assert why in (await fleet.run(*arguments, status=status)).stderr
    await fleet.call("release", taken.id)
    assert await fleet.is_empty()
    [removal] = await fleet.call("remove_project", "app", volumes=True)
    assert (removal.plan.instances, fleet.engines["a"].networks()) == ([], [])


async def test_an_older_inventory_is_named_with_the_fix(services, shell):
    older = await services.peer()
    shell.environment |= {"GPUFLEET_SERVER": str(older.address), "DOCKER_CONFIG": str(shell.folder)}
    (shell.folder / "compose.yaml").write_text(ONE_MACHINE)
    for arguments in (("deploy", "-y"), ("run", "busybox")):
        told = (await asyncio.to_thread(shell.run, *arguments, status=1)).stderr
        assert (str(older.address) in told, "upgrade gpufleet" in told) == (True, True)
