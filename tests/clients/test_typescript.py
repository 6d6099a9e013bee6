"""examples/typescript, generated, compiled and run against real processes."""

import json
import shutil
import signal
import subprocess

import pytest

from gpufleet.client import Client
from gpufleet_sim.nvidia import add_nvidia
from tests.support import needs
from tests.support.processes import Process
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("typescript")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The command that runs it, built in a copy of what it needs of the project."""
    if not (needs.TOOLS / "typescript/installed").exists():
        needs.missing("the TypeScript example's packages: run `make tools`")
    copy = tmp_path_factory.mktemp("project")
    built = shutil.ignore_patterns("node_modules", "gen", "dist")
    for name in ("protos", "third_party", "examples"):
        shutil.copytree(needs.PROJECT / name, copy / name, ignore=built)
    for name in ("buf.yaml", "buf.gen.yaml"):
        shutil.copy(needs.PROJECT / name, copy)
    folder = copy / "examples/typescript"
    (folder / "node_modules").symlink_to(needs.TOOLS / "typescript/node_modules")
    subprocess.run([needs.program("npm"), "run", "build", "--no-update-notifier"], cwd=folder, check=True)
    return [needs.program("node"), folder / "dist/src/main.js"]


def lines(text):
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def test_it_lists_every_page_over_tls_with_a_token(example, shell):
    server = shell.inventory("--tls").address
    with Client(server, token="", state_dir=shell.state_dir) as client:
        for name in "edcba":
            client.add_instance(f"unix:{shell.folder}/{name}", name=name, fleet="x" if name == "c" else "lab")
        _, token = client.create_token("reader")
    shell.environment["GPUFLEET_SERVER"] = server.replace("127.0.0.1", "localhost")
    trust = ("--ca-cert", shell.state_dir / "keys/ca.crt")

    def run(*arguments, token=token, status=0):
        environment = shell.environment | {"GPUFLEET_TOKEN": token}
        done = subprocess.run([*example, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    listed = lines(run("list", *trust, "--fleet", "lab", "--page-size", "1").stdout)
    assert [each["name"] for each in listed] == ["a", "b", "d", "e"]
    assert "UNAUTHENTICATED" in run("watch", *trust, token="wrong", status=1).stderr
    assert "certificate" in run("watch", "--tls", status=1).stderr
    assert "--page-size takes a number" in run("list", "--page-size", "many", status=2).stderr


def test_its_watch_resumes_after_a_lost_connection_and_starts_afresh_after_a_restart(
    example, shell, tree, relay_to
):
    tree.add_host("gpu-1")
    add_nvidia(tree, count=2, driver="570.86.15")
    shim, inventory = shell.shim(tree.root), shell.inventory()
    relay = relay_to(inventory.address)
    with Client(inventory.address, token="", state_dir=shell.state_dir) as client:
        leaving = client.add_instance(f"unix:{shell.folder}/none", name="leaving")
        command = [*example, "watch", "--server", relay.address]
        watch = Process(command, shell.environment, shell.folder / "watch")
        try:
            watch.wait_for("leaving")
            client.add_instance(shim.address, name="gpu-1")
            watch.wait_for('"status":"INSTANCE_STATUS_ONLINE","driver":"570.86.15","gpus":["H100","H100"]')
            with relay.broken():
                watch.wait_for("Trying again")
                client.remove_instance("leaving")
            until(lambda: {"removed": leaving.id} in lines(watch.stdout) or watch.stdout.count("reset") > 1)
            assert watch.stdout.count("reset") == 1

            inventory.stop(signal.SIGKILL)
            shell.inventory(listen=inventory.address)
            client.add_instance(f"unix:{shell.folder}/none", name="late")
            watch.wait_for("late")
            fleet = set()
            for line in lines(watch.stdout):
                fleet = set() if "reset" in line else (fleet | {line.get("id")}) - {line.get("removed"), None}
            assert fleet == {each.id for each in client.list_instances()}
        finally:
            watch.stop()
