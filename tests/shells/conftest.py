"""One inventory, one shim and one engine for the tests of a module, each a process of its own."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpufleet.client import Client
from gpufleet.common.v1.job_pb2 import JOB_STATE_PENDING, JOB_STATE_RUNNING
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE
from tests.support.containers import make_nodes
from tests.support.docker import BUSYBOX, Podman, private_engine
from tests.support.processes import Shell
from tests.support.projects import simulated_root
from tests.support.terminals import Terminal
from tests.support.waiting import PATIENCE, until


class Lab:
    # The engine has no bridge.
    NETWORK = ("--network", "none")

    def __init__(self, shell, engine):
        self.shell, self.engine, self.tree = shell, engine, simulated_root(shell.folder, "gpu-1", gpus=2)
        self.inventory, self._terminals = shell.inventory(), []
        self.client = Client(shell.environment["GPUFLEET_SERVER"], state_dir=shell.state_dir)
        make_nodes(self.tree)
        Podman.describe_gpus(engine.url, self.tree)
        self._start_shim()
        shell.run("host", "add", f"unix:{shell.folder}/shim-gpu-1/shim.sock", "--name", "gpu-1")
        self._until_host_is(INSTANCE_STATUS_ONLINE)

    @contextlib.contextmanager
    def shim_killed(self):
        self.shim.stop(9)
        try:
            self._until_host_is(INSTANCE_STATUS_UNREACHABLE)
            yield
        finally:
            self._start_shim()
            self._until_host_is(INSTANCE_STATUS_ONLINE)

    def starter(self, kind, *flags):
        """The arguments that come before a command."""
        return {
            "process": ("submit", "--grace", "1s", *flags, "--"),
            "container": ("submit", "--grace", "1s", *flags, *self.NETWORK, "--image", BUSYBOX, "--"),
            "run": ("run", *flags, *self.NETWORK, BUSYBOX),
        }[kind]

    def start_job(self, kind, *flags, script="exec sleep 600", **variables):
        job_id = self.shell.run(*self.starter(kind, *flags), "sh", "-c", script, **variables).stdout.strip()
        until(lambda: self.client.get_job(job_id).state != JOB_STATE_PENDING)
        job = self.client.get_job(job_id)
        assert job.state == JOB_STATE_RUNNING, job.reason
        return job_id

    def last_job(self):
        """Once it has ended."""
        *_, job = self.client.list_jobs(all=True)
        return self.client.wait_jobs([job.id])[0]

    def terminal(self, *arguments, **options):
        self._terminals.append(Terminal(self.shell, *arguments, **options))
        return self._terminals[-1]

    def popen(self, *arguments, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        command = [self.shell.program, *arguments]
        return subprocess.Popen(command, env=self.shell.environment, cwd=self.shell.folder, **streams)

    def pipe(self, *arguments, input=b""):
        """Returns the exit status, the output and the errors."""
        with self.popen(*arguments) as process:
            try:
                output, errors = process.communicate(input, PATIENCE)
            finally:
                process.kill()
        return process.returncode, output, errors

    def is_idle(self):
        [host] = self.client.list_instances()
        return not any(use.holders for use in host.usage.accelerators)

    def tidy(self):
        while self._terminals:
            self._terminals.pop().close()
        if ids := [job.id for job in self.client.list_jobs()]:
            self.client.cancel_jobs(ids)
            self.client.wait_jobs(ids)

    def _start_shim(self):
        self.shim = self.shell.shim(self.tree.root, "--processes", "--docker-host", self.engine.url)
        assert self.shim.address

    def _until_host_is(self, status):
        until(lambda: [host.status for host in self.client.list_instances()] == [status])


@pytest.fixture(scope="module")
def shared_lab():
    # Outside pytest's folders, which another account cannot enter.
    folder = Path(tempfile.mkdtemp(prefix="gpufleet-shells-"))
    folder.chmod(0o755)
    with private_engine() as engine, contextlib.closing(Shell(folder)) as shell:
        lab = Lab(shell, engine)
        with lab.client:
            yield lab
    shutil.rmtree(folder)


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.tidy()
    for service in (shared_lab.shim, shared_lab.inventory):
        assert [log for log in service.logs if log["level"] == "error"] == []
