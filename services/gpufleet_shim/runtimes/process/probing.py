"""Finds out, by trying, what this host lets the shim do for plain processes."""

import asyncio
import contextlib
import os
import pwd
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gpufleet.common.v1.instance_info_pb2 import ProcessSupport
from gpufleet_rpc import logs
from gpufleet_shim.runtimes.process import members
from gpufleet_shim.runtimes.process.cgroups import Controls, JobCgroups
from gpufleet_shim.runtimes.process.hierarchies import SYSTEMD, UNIFIED, Hierarchy
from gpufleet_shim.runtimes.process.launch import Launch, NotStartedError
from gpufleet_shim.runtimes.process.spawning import Spawner, request_for

# Every host has it, and it opens unless a fence works. Opening a GPU could wake it or hang.
_DEVICE = "/dev/full"
_TRIAL = Launch(command=[], directory="/", cpus=1, memory_mib=256, forbidden_devices=[_DEVICE])
_ABANDONED_SECONDS = 120
# The controllers of v1 in which systemd limits a unit. Its limits are meant for the shim, not for jobs.
_UNIT_CONTROLLERS = {UNIFIED, SYSTEMD, "cpu", "memory", "pids", "blkio", "devices"}

log = logs.logger("shim")


@dataclass(frozen=True)
class Host:
    """What works here."""

    support: ProcessSupport
    controls: Controls
    spawner: Spawner


async def probe(hierarchies: list[Hierarchy]) -> Host:
    is_root = os.geteuid() == 0
    account = await asyncio.to_thread(_own_account)
    if is_root:
        controls, reason = await _probe_controls(hierarchies)
    else:
        controls, reason = Controls(), "The shim does not run as root."
    support = ProcessSupport(
        account=account,
        for_users=is_root,
        fenced=bool(controls.devices),
        unfenced_reason=reason,
        limits_cpus=bool(controls.cpu),
        limits_memory=bool(controls.memory),
    )
    return Host(support, controls, await _probe_spawner(hierarchies, account))


def _own_account() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


async def _probe_controls(hierarchies: list[Hierarchy]) -> tuple[Controls, str]:
    """Also returns why jobs are not fenced, if they are not."""
    controls = await asyncio.to_thread(_writable_controls, hierarchies)
    reason = "The shim cannot make cgroups." if not controls.tracking else "No cgroup can forbid devices."
    if not _opens(_DEVICE):
        reason = f"The shim cannot test a fence, as it cannot open {_DEVICE}."
    elif controls.tracking:
        for hierarchy in _having(hierarchies, UNIFIED, "devices"):
            if not (reason := await _failure_of(fenced := replace(controls, devices=hierarchy))):
                return fenced, ""
    return Controls() if await _failure_of(controls) else controls, reason


def _writable_controls(hierarchies: list[Hierarchy]) -> Controls:
    def first(purpose: str, *controllers: str) -> Hierarchy | None:
        candidates = _having(hierarchies, *controllers)
        return next((found for found in candidates if _can_create(Controls(**{purpose: found}))), None)

    for hierarchy in hierarchies:
        _remove_abandoned_probes(hierarchy)
    return Controls(
        tracking=first("tracking", UNIFIED, SYSTEMD, "pids", "freezer", "devices"),
        cpu=first("cpu", "cpu", UNIFIED),
        memory=first("memory", "memory", UNIFIED),
    )


def _having(hierarchies: list[Hierarchy], *controllers: str) -> list[Hierarchy]:
    return [found for controller in controllers for found in hierarchies if controller in found.controllers]


def _trial_cgroups(controls: Controls) -> JobCgroups:
    return JobCgroups(controls, f"probe-{int(time.time())}-{os.urandom(6).hex()}", _TRIAL)


def _can_create(controls: Controls) -> bool:
    cgroups = _trial_cgroups(controls)
    try:
        cgroups.create()
    except OSError:
        return False
    finally:
        members.remove_cgroups(cgroups.paths)
    return True


async def _failure_of(controls: Controls) -> str:
    """Has a child enter such cgroups, and fail to open the device if they forbid it."""
    cgroups = _trial_cgroups(controls)
    try:
        # Not in a thread, which could go on after a cancelled probe has cleaned up.
        cgroups.create()
        await Spawner().check(request_for(_TRIAL, cgroups))
    except OSError as error:
        return f"The kernel does not let the shim forbid devices: {error.strerror}."
    except NotStartedError as error:
        return str(error)
    finally:
        members.remove_cgroups(cgroups.paths)
    return ""


def _remove_abandoned_probes(hierarchy: Hierarchy) -> None:
    """A shim that is killed while it probes leaves its cgroups."""
    with contextlib.suppress(OSError, ValueError):
        for cgroup in list(hierarchy.parent.glob("probe-*-*")):
            if int(cgroup.name.split("-")[1]) < time.time() - _ABANDONED_SECONDS:
                members.remove_cgroups([str(cgroup)])


def _opens(device: str) -> bool:
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError:
        return False
    return Path(device).is_char_device()


async def _probe_spawner(hierarchies: list[Hierarchy], account: str) -> Spawner:
    in_unit = [found for found in hierarchies if found.own != found.base]
    # The hierarchies by which systemd finds the processes that it ends.
    watched = _having(in_unit, UNIFIED, SYSTEMD)
    if not watched:
        return Spawner()
    candidates = []
    if os.geteuid() == 0:
        limiting = [found for found in in_unit if found.controllers & _UNIT_CONTROLLERS]
        left = dict.fromkeys([*watched, *(found for found in limiting if os.access(found.base, os.W_OK))])
        candidates.append(Spawner(cgroups=tuple(str(found.parent / "supervisors") for found in left)))
    # A login session is no reason for a scope, which the user's manager would end at logout.
    is_service = not watched[0].own.name.endswith(".scope")
    if is_service:
        candidates += _scope_spawners(watched[0].own, account)
    reason = "The account has no systemd manager of its own that lingers."
    for spawner in candidates:
        try:
            await spawner.check(request_for(_TRIAL))
            return spawner
        except NotStartedError as error:
            reason = str(error)
        finally:
            members.remove_cgroups(list(spawner.cgroups))
    if is_service:
        log.warning("jobs will end when the shim's unit stops, unless it has KillMode=process", reason=reason)
    return Spawner()


def _scope_spawners(own_cgroup: Path, account: str) -> list[Spawner]:
    if not (program := shutil.which("systemd-run", path=f"{os.environ.get('PATH', '')}:/usr/bin:/bin")):
        return []
    wrapper = (program, "--scope", "--quiet", "--collect", "--description=gpufleet job")
    if os.geteuid() == 0:
        return [Spawner(wrapper=wrapper)]
    if (
        f"user@{os.geteuid()}.service" in own_cgroup.parts
        or Path("/var/lib/systemd/linger", account).exists()
    ):
        folder = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.geteuid()}")
        return [Spawner(wrapper=(*wrapper, "--user"), wrapper_environment={"XDG_RUNTIME_DIR": folder})]
    return []
