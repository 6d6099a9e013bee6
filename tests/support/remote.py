"""Real processes on real engines: hosts that have joined over TLS, and see none of the caller's folders."""

import functools
import shlex
import subprocess
import textwrap

from gpufleet.client import Client
from tests.support import needs
from tests.support.ports import free_address
from tests.support.processes import GPUFLEET
from tests.support.projects import simulated_root
from tests.support.waiting import until

# It prints its arguments, and idles.
_APP = 'ENTRYPOINT ["sh", "-c", "trap exit TERM; echo $0 $@; sleep 600 & wait"]'


class RemoteFleet:
    """`laptop` is the caller's home. It and `hidden` are empty folders to every shim and engine."""

    def __init__(self, shell, engines, hidden=()):
        self.shell, self.engines, self.laptop = shell, engines, shell.folder / "laptop"
        self.laptop.mkdir()
        self._hiding = [f"mount -t tmpfs tmpfs {shlex.quote(str(path))}" for path in (self.laptop, *hidden)]
        shell.environment |= {"DOCKER_CONFIG": str(shell.folder / "docker")}
        self.inventory = shell.inventory("--tls")
        self.address = shell.environment["GPUFLEET_SERVER"]
        self.admin = Caller(self, (shell.state_dir / "admin.token").read_text().strip())
        self.shims = {}

    def add_host(self, name, gpus=0, amd_gpus=0):
        shell, engine, address = self.shell, self.engines[name], free_address()
        engine.on_host("sh", "-ec", "; ".join(self._hiding))
        engine.import_image("example/app:1", _APP)
        engine.import_image("example/cuda-app:1", _APP, "ENV NVIDIA_REQUIRE_CUDA=cuda>=12.0")
        tree = simulated_root(shell.folder, name, gpus, amd_gpus)
        self.admin.run("join", "auto", address, "--name", name, "--state-dir", shell.folder / f"shim-{name}")
        program = shell.folder / f"blind-{name}"
        script = "; ".join([*self._hiding, f"PATH={engine.unpacked}/usr/bin:$PATH", f'exec {GPUFLEET} "$@"'])
        program.write_text(
            f'#!/bin/sh\nexec {needs.program("unshare")} --mount sh -ec "$(cat "$0.sh")" sh "$@"\n'
        )
        program.with_suffix(".sh").write_text(script)
        program.chmod(0o755)
        shell.program = str(program)
        self.shims[name] = shell.shim(tree.root, "--tls", "--docker-host", engine.url, listen=address)
        shell.program = GPUFLEET
        with self.admin.client() as client:
            until(lambda: client.get_instance(name).info.capabilities)

    def add_user(self, name, *flags):
        return Caller(self, self.shell.json("user", "add", name, *flags)["token"], name)

    def containers(self):
        with self.admin.client() as client:
            return {one.name: one for one in client.list_containers()}

    def inside(self, container, script):
        """Runs a script in a container by Docker's own client, and returns what it prints."""
        engine = self.engines[self.containers()[container].instance]
        command = [engine.client, "exec", container, "sh", "-ec", script]
        return subprocess.run(
            command, env=engine.environment, capture_output=True, text=True, check=True
        ).stdout

    def clear(self):
        with self.admin.client() as client:
            usages = [host.usage for host in client.list_instances()]
            for project in {one.project for usage in usages for one in (*usage.containers, *usage.volumes)}:
                list(client.remove_project(project, volumes=True))


class Caller:
    """Someone at the laptop, with one token."""

    def __init__(self, fleet, token, name=""):
        self.name, self._fleet, self._token = name, fleet, token
        self.environment = fleet.shell.environment | {
            "HOME": str(fleet.laptop),
            "GPUFLEET_TOKEN": token,
            "GPUFLEET_CA_CERT": str(fleet.shell.state_dir / "keys/ca.crt"),
            "GPUFLEET_STATE_DIR": str(fleet.laptop / ".state"),
        }

    def client(self):
        return Client(self._fleet.address, token=self._token, ca_cert=self.environment["GPUFLEET_CA_CERT"])

    def run(self, *arguments, cwd=None, status=0):
        """Returns all that it printed."""
        done = subprocess.run(
            [GPUFLEET, *map(str, arguments)],
            env=self.environment,
            cwd=cwd or self._fleet.laptop,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert (done.returncode, "Traceback" in done.stdout) == (status, False), done.stdout
        return done.stdout

    def at(self, folder):
        """`run`, in that folder."""
        return functools.partial(self.run, cwd=folder)


def write(folder, **files):
    """`compose` is compose.yaml."""
    for name, text in files.items():
        path = folder / ("compose.yaml" if name == "compose" else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return folder
