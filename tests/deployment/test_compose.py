"""docker-compose.yml, as the real Compose reads it."""

import graphlib
import json
import socket
import ssl
import stat
import subprocess

import httpx
import pytest

from gpufleet_sim.nvidia import add_nvidia
from tests.support import needs
from tests.support.deployments import Container, finished, make_secrets, until_online

SECRETS = {"POSTGRES_PASSWORD": "p" * 48, "GPUFLEET_JOIN_TOKEN": "j" * 48}


def config(*flags, **variables):
    command = [needs.program("docker-compose"), "--env-file=/dev/null", *flags, "config", "--format=json"]
    return subprocess.run(command, cwd=needs.PROJECT, env=variables, capture_output=True, text=True)


def services_of(*flags, **variables):
    done = config(*flags, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(name):
    others = {key: value for key, value in SECRETS.items() if key != name}
    for refused in (config(**others), config(**others, **{name: ""})):
        assert refused.returncode != 0
        assert name in refused.stderr and "deploy/make-secrets" in refused.stderr


def test_secrets_are_new_and_private_and_never_overwritten(tmp_path):
    assert len({*make_secrets().values(), *make_secrets().values()}) == 4
    command = [needs.PROJECT / "deploy/make-secrets", tmp_path / ".env"]
    subprocess.run(command, check=True)
    written = (tmp_path / ".env").read_text()
    assert subprocess.run(command, capture_output=True).returncode != 0
    assert (tmp_path / ".env").read_text() == written
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    password = services_of(f"--env-file={tmp_path / '.env'}")["inventory"]["environment"]["PGPASSWORD"]
    assert f"POSTGRES_PASSWORD={password}\n" in written


def test_the_defaults_are_closed():
    services = services_of(**SECRETS)
    assert set(services) == {"postgres", "inventory", "gateway", "join", "shim"}
    assert [port["host_ip"] for each in services.values() for port in each.get("ports", ())] == [
        "127.0.0.1"
    ] * 2
    assert {name for name, each in services.items() if each.get("user") == "0:0"} == {"join", "shim"}
    assert {name for name, each in services.items() if each.get("cap_drop") != ["ALL"]} == {"shim"}
    shim = services["shim"]
    assert shim["pid"] == "host"
    assert "state" not in [volume["source"] for volume in shim["volumes"]]
    assert not [secret for secret in SECRETS.values() if secret in json.dumps(shim)]


def test_the_demo_profile_as_processes(site, tree):
    tree.add_host("lab")
    add_nvidia(tree, count=2)
    services = services_of("--profile=demo", **make_secrets(), GPUFLEET_PUBLIC_NAME="fleet.example.org")
    containers, processes = {}, {}
    order = graphlib.TopologicalSorter({name: each.get("depends_on", {}) for name, each in services.items()})
    for name, each in services.items():
        mounts = {volume["target"]: folder_of(site, tree, volume) for volume in each["volumes"]}
        containers[name] = Container(each["command"], each.get("environment", {}), mounts)
    for name, port in {"inventory": "7411", "gateway": "7410", "shim": "7412"}.items():
        site.services[f"{name}:{port}"] = containers[name].ports[port]
    containers["demo"].ports = containers[services["demo"]["network_mode"].removeprefix("service:")].ports
    checks = {
        name: each["healthcheck"]["test"][1:] for name, each in services.items() if "healthcheck" in each
    }
    for name in order.static_order():
        if name == "postgres":
            site.serve_database("postgres:5432", services[name]["environment"], checks.pop(name))
            continue
        processes[name] = site.start(containers[name])
        if name == "join":
            assert finished(processes[name]) == f"Joined as {socket.gethostname()}.\n"
        elif name != "demo":
            site.wait_until_healthy(containers[name], processes[name], checks[name])

    state = site.volume("state")
    for port in ("inventory:7411", "gateway:7410"):
        site.services[f"fleet.example.org:{port[-4:]}"] = site.services[port]
    for service in ("inventory:7411", "fleet.example.org:7411", "fleet.example.org:7410"):
        site.prove_name(service, state / "keys/ca.crt")
    with httpx.Client(
        base_url=f"https://{site.services['gateway:7410']}",
        verify=ssl.create_default_context(cafile=state / "keys/ca.crt"),
        headers={"Authorization": f"Bearer {(state / 'admin.token').read_text().strip()}"},
        trust_env=False,
        timeout=60,
    ) as http:
        online = until_online(lambda: http.get("/v1/instances").json().get("instances", ()), 13)
        assert "<html" in http.get("/", headers={"Host": "fleet.example.org"}).text
    [host] = (each for each in online if not each.get("simulated"))
    assert (host["info"]["hostname"], len(host["info"]["accelerators"])) == ("lab", 2)
    assert not (state / "inventory.db").exists()
    allocate = ("gpufleet", "allocate", "--server=127.0.0.1:7411", "--gpu=2", f"--host={host['name']}")
    allocated = site.execute(containers["inventory"], *allocate)
    assert allocated.returncode == 0, allocated.stderr

    for name, check in checks.items():
        processes[name].popen.kill()
        processes[name].popen.wait()
        failed = site.execute(containers[name], *check)
        assert (failed.returncode, failed.stderr.count("\n")) == (1, 1), name


def folder_of(site, tree, volume):
    if volume["type"] == "volume":
        return site.volume(volume["source"])
    return {"/": tree.root, "/var/run/docker.sock": site.folder / "no-engine.sock"}[volume["source"]]
