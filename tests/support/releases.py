"""Runs a released gpufleet from git history, beside the one in the working tree."""

import contextlib
import io
import subprocess
import sysconfig
import tarfile
import venv
from dataclasses import dataclass

from tests.support import needs
from tests.support.ports import free_address
from tests.support.processes import GPUFLEET
from tests.support.projects import simulated_root
from tests.support.waiting import until

COMMITS = {"0.1.0": "6bb30e7"}


@dataclass(frozen=True)
class Release:
    program: str
    python: str = ""


CURRENT = Release(GPUFLEET)


def check_out(version, folder):
    """Gives the release a virtual environment that has this one's dependencies, but not its gpufleet."""
    git, commit = [needs.program("git"), "-C", needs.PROJECT], COMMITS[version]
    archive = subprocess.run([*git, "archive", commit, "libs", "services"], capture_output=True)
    if archive.returncode:
        needs.missing(f"release {version} in git history, as commit {commit}: {archive.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    venv.create(folder / "venv", symlinks=True)
    # Python reads no .pth file in a folder that another names, so the editable install stays out of sight.
    paths = [folder / "libs", folder / "services", *map(sysconfig.get_path, ("purelib", "platlib"))]
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "release.pth").write_text("".join(f"{path}\n" for path in paths))
    python, program = folder / "venv/bin/python", folder / "venv/bin/gpufleet"
    program.write_text(f"#!{python}\nfrom gpufleet_cli.main import main\nraise SystemExit(main())\n")
    program.chmod(0o755)
    return Release(str(program), str(python))


class MixedFleet:
    """An inventory and shims as processes, each of any release. Commands go to the release `cli`."""

    def __init__(self, shell, engines):
        self.shell, self.engines, self.cli = shell, engines, CURRENT
        self.services, self._addresses, self._shim_flags = {}, {}, {}
        shell.environment["DOCKER_CONFIG"] = str(shell.folder / "docker")

    def start_inventory(self, release):
        """In the place of the one that is running, if one is. So does `start_shim`."""
        with self._replacing("inventory", release) as address:
            self.services["inventory"] = self.shell.inventory(listen=address)

    def start_shim(self, name, release):
        with self._replacing(name, release) as address:
            root, flags = self.shell.folder / name, self._shim_flags[name]
            self.services[name] = self.shell.shim(root, *flags, listen=address)
        self.services[name].wait_for('"event": "listening"')

    def add_host(self, name, release, gpus, joins=False):
        """One that joins is reached over mutual TLS, and any other by its socket."""
        simulated_root(self.shell.folder, name, gpus)
        state_dir = self.shell.folder / f"shim-{name}"
        self._shim_flags[name] = ["--docker-host", self.engines[name].url, *(["--tls"] if joins else [])]
        if joins:
            address = self._addresses[name] = free_address()
            token = (self.shell.state_dir / "admin.token").read_text().strip()
            with self._as(release):
                flags = ("--name", name, "--state-dir", state_dir)
                self.shell.run("join", "auto", address, *flags, GPUFLEET_TOKEN=token)
        self.start_shim(name, release)
        if not joins:
            self.run("host", "add", f"unix:{state_dir}/shim.sock", "--name", name)
        self.until_status(name, "ONLINE")

    def stop(self, name):
        process = self.services.pop(name)
        assert (process.stop(), "Traceback" in process.stderr) == (0, False), process.stderr

    def run(self, *arguments, **options):
        with self._as(self.cli):
            return self.shell.run(*arguments, **options)

    def json(self, *arguments, **options):
        with self._as(self.cli):
            return self.shell.json(*arguments, **options)

    def until_status(self, name, status):
        until(lambda: self.json("host", "show", name)["status"] == f"INSTANCE_STATUS_{status}")

    def containers(self):
        return {container["name"]: container for container in self.json("ps")["containers"]}

    def events(self):
        return self.json("events")["events"]

    @contextlib.contextmanager
    def _replacing(self, name, release):
        if name in self.services:
            self.stop(name)
        with self._as(release):
            yield self._addresses.setdefault(name, free_address())

    @contextlib.contextmanager
    def _as(self, release):
        self.shell.program = release.program
        try:
            yield
        finally:
            self.shell.program = GPUFLEET
