"""Local binds in real containers, on a host that is not the caller's machine."""

import asyncio
import os
import subprocess

import pytest

import gpufleet_compose
from gpufleet.common.v1.user_pb2 import User
from gpufleet.inventory.v1.project_service_pb2 import Origin
from gpufleet_rpc.errors import FailedPreconditionError
from tests.support.folders import Link, make, read
from tests.support.projects import compose, engines, fleet

__all__ = ["engines", "fleet"]


@pytest.fixture
async def laptop(fleet, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)
    monkeypatch.setattr("gpufleet._calls.projects.origin", lambda: Origin(boot_id="another machine's"))
    await fleet.host("gpu-1")
    return make(fleet.shell.folder / "laptop", {})


async def deploy(fleet, laptop, token="", **services):
    services = {name: f"network_mode: none, {keys}" for name, keys in services.items()}
    make(laptop.parent, {"compose.yaml": f"name: app\n{compose(**services)}"})
    loaded = gpufleet_compose.load([laptop.parent / "compose.yaml"], environment={}, portable=True)
    return await fleet.call("deploy_project", loaded.project, token=token)


async def inside(fleet, service, script):
    engine = fleet.engines["gpu-1"]
    command = [engine.client, "exec", f"app-{service}-1", "sh", "-ec", script]
    done = await asyncio.to_thread(
        subprocess.run, command, env=engine.environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_running_containers_see_changes_and_share_what_lies_within(fleet, laptop, tmp_path):
    make(laptop, {"app.conf": "1", "code": "1"})
    make(tmp_path / "outside", {"secret": ""})
    services = {
        "whole": "volumes: [./laptop:/app]",
        "parts": "volumes: [./laptop/out/data:/data, './laptop/app.conf:/conf:ro']",
        "reader": "volumes: ['./laptop:/app:ro']",
    }
    await deploy(fleet, laptop, **services)
    await inside(fleet, "parts", "echo -n result > /data/result")
    await deploy(fleet, make(laptop, {"app.conf": "22", "code": "22"}), **services)
    assert await inside(fleet, "parts", "cat /conf") == "22"
    for name in ("whole", "reader"):
        assert await inside(fleet, name, "cd /app; cat app.conf code out/data/result") == "2222result"

    await inside(fleet, "whole", f"cd /app; mv out old; mkdir out; ln -s {tmp_path}/outside out/data")
    await asyncio.to_thread(fleet.engines["gpu-1"].api, "POST", "/containers/app-parts-1/restart", t=0)
    assert await inside(fleet, "parts", "ls /data") == "result\n"


async def test_a_folder_that_a_volume_hides_is_not_sent(fleet, laptop):
    os.truncate(make(laptop, {"code": "1", ".venv/torch.so": "", "data/x": "2"}) / ".venv/torch.so", 2**32)
    await deploy(fleet, laptop, web="volumes: ['./laptop:/app:ro', /app/.venv, ./laptop/data:/app/data]")
    assert await inside(fleet, "web", "cd /app; ls .venv; cat code data/x") == "12"


async def test_one_service_takes_no_folder_away_from_another(fleet, laptop):
    await deploy(fleet, make(laptop, {"data/x": "1"}), whole="volumes: [./laptop:/app]")
    with pytest.raises(FailedPreconditionError, match=r"which app-whole-1 mounts\. Deploy whole too"):
        await deploy(fleet, laptop, whole="profiles: [off]", part="volumes: [./laptop/data:/data]")
    assert await inside(fleet, "whole", "cat /app/data/x") == "1"


async def test_a_failed_deploy_puts_the_files_back(fleet, laptop):
    await deploy(fleet, make(laptop, {"code": "good"}), web="volumes: [./laptop:/app]")
    make(laptop, {"code": "bad", "more": ""})
    with pytest.raises(FailedPreconditionError, match="cannot start"):
        await deploy(fleet, laptop, web="volumes: [./laptop:/app], entrypoint: [/nothing]")
    assert await inside(fleet, "web", "ls /app; cat /app/code") == "code\ngood"


async def test_a_users_files_are_their_accounts_and_stay_until_their_volumes_go(fleet, laptop):
    _, token = await fleet.call("create_user", User(name="alice"))
    keys = "volumes: [./laptop:/app, ./laptop/cache:/cache]"
    await deploy(fleet, make(laptop, {"code": "1"}), token, web=keys)
    script = "echo 2 >> /app/code; touch /cache/made; stat -c %u /app/code /app/cache/made"
    assert await inside(fleet, "web", script) == "2001\n2001\n"
    await fleet.call("remove_project", "app", token=token)
    await deploy(fleet, laptop, token, web=keys)
    assert await inside(fleet, "web", "cat /app/code; ls /cache") == "12\nmade\n"
    await fleet.call("remove_project", "app", token=token)
    await fleet.call("remove_project", "app", volumes=True, token=token)
    assert read(fleet.shims["gpu-1"].state_dir / "binds") == {}


async def test_a_bind_too_large_to_read_at_once_is_still_sent(fleet, laptop):
    os.truncate(make(laptop, {"model": ""}) / "model", 2**25)
    await deploy(fleet, laptop, web="volumes: [./laptop:/app]")
    assert await inside(fleet, "web", "stat -c %s /app/model") == f"{2**25}\n"
    assert list(fleet.shims["gpu-1"].state_dir.glob("binds/app/admin/files/*/model"))
    await deploy(fleet, make(laptop, {"code": "1"}), web="volumes: [./laptop:/app]")
    os.truncate(laptop / "model", 2**31)
    with pytest.raises(FailedPreconditionError, match=r"limit of 1 GiB.*move \./laptop aside"):
        await deploy(fleet, laptop, web="volumes: [./laptop:/app]")
    assert await inside(fleet, "web", "cat /app/code") == "1"


async def test_the_callers_own_machine_binds_what_could_not_be_sent(fleet):
    await fleet.host("gpu-1")
    laptop = make(fleet.shell.folder / "laptop", {"models/big": "", "odd/out": Link("/etc")})
    os.truncate(laptop / "models/big", 2**40)
    os.mkfifo(laptop / "pipe")
    await deploy(fleet, laptop, web="volumes: [./laptop/models:/m, ./laptop/odd:/o, ./laptop/pipe:/p]")
    await inside(fleet, "web", "test -f /m/big; test -L /o/out; test -p /p; touch /m/made")
    assert (laptop / "models/made").exists()
