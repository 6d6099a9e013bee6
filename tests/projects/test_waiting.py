"""`deploy --wait` on containers that have no health check."""

import pytest

from gpufleet.errors import FailedPreconditionError

READINESS = "gpufleet_inventory.projects.readiness"


def file(script):
    keys = f"image: busybox, network_mode: none, restart: always, stop_signal: SIGKILL, command: {script}"
    return f"services: {{web: {{{keys}}}}}"


async def test_a_crash_loop_fails_and_a_start_at_the_second_try_passes(fleet, monkeypatch):
    await fleet.host("a", gpus=0)
    with monkeypatch.context() as patched:
        patched.setattr(f"{READINESS}.MOST_RESTARTS", 2)
        # However slow the machine is, no run is long enough.
        patched.setattr(f"{READINESS}.STEADY_SECONDS", 600)
        patched.setattr(f"{READINESS}.STEADY_AFTER_RESTART_SECONDS", 600)
        with pytest.raises(FailedPreconditionError, match="app-web-1 keeps exiting"):
            await fleet.deploy(file("[sh, -c, 'sleep 0.5; exit 1']"), wait=True)
    await fleet.call("remove_project", "app")

    monkeypatch.setattr(f"{READINESS}.STEADY_AFTER_RESTART_SECONDS", 0.2)
    await fleet.deploy(file("[sh, -c, 'mkdir /tried || exec sleep 600']"), wait=True)
    assert (await fleet.containers())["app-web-1"].state == "running"
