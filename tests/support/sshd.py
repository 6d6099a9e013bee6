"""Real OpenSSH servers on loopback, each with a home folder of its own."""

import contextlib
import functools
import getpass
import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from gpufleet.inventory.v1.ssh_pb2 import SshHop
from gpufleet_ssh import tunnel
from tests.support.needs import TOOLS, missing
from tests.support.ports import free_port
from tests.support.waiting import until

USER = getpass.getuser()
_UNPACKED = TOOLS / "sshd"


@functools.cache
def session_path():
    """The system's own Python comes first only if the wheels that the tests pack will fit it."""
    system = "/usr/bin:/bin"
    if Path("/usr/bin/python3").resolve().name == "python{}.{}".format(*sys.version_info):
        return system
    return f"{Path(sys.executable).resolve().parent}:{system}"


class Sshd:
    def __init__(self, folder, public_key="", *options, **variables):
        """`options` are sshd's, and `variables` are set in every session."""
        if not (_UNPACKED / "usr/sbin/sshd").exists():
            missing("sshd: run `make tools`")
        self.folder, self.home = folder, folder / "home"
        self.authorized_keys = self.home / ".ssh/authorized_keys"
        self.authorized_keys.parent.mkdir(parents=True)
        self.authorized_keys.write_text(f"{public_key}\n")
        self.port = free_port()
        self._variables = {"HOME": self.home, "PATH": session_path()} | variables
        self.start(*options)

    @property
    def host_key(self):
        return tunnel.ensure_key(self.folder / "host_key")

    @property
    def hop(self):
        return SshHop(hostname="127.0.0.1", port=self.port, user=USER, host_key=self.host_key)

    @property
    def log(self):
        return (self.folder / "sshd.log").read_text()

    def start(self, *options):
        tunnel.ensure_key(self.folder / "host_key")
        settings = [
            *options,
            f"ListenAddress=127.0.0.1:{self.port}",
            "PidFile=none",
            "StrictModes=no",
            "PasswordAuthentication=no",
            "KbdInteractiveAuthentication=no",
            "PermitUserRC=no",
            f'AuthorizedKeysFile="{self.authorized_keys}"',
            "SetEnv=" + " ".join(f'"{name}={value}"' for name, value in self._variables.items()),
        ]
        command = [_UNPACKED / "usr/sbin/sshd", "-D", "-e", "-f", "/dev/null", "-h", self.folder / "host_key"]
        with (self.folder / "sshd.log").open("w") as log:
            self._process = subprocess.Popen(
                [*command, *(f"-o{each}" for each in settings)], env=self._environment(), stderr=log
            )
        until(lambda: "Server listening" in self.log or self._process.poll() is not None)
        assert self._process.poll() is None, self.log

    def drop_connections(self):
        for child in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()

    def stop(self):
        if self._process.poll() is None:
            self.drop_connections()
            self._process.kill()
            self._process.wait()

    def change_host_key(self):
        self.stop()
        (self.folder / "host_key").unlink()
        self.start()

    def close(self):
        """Also ends whatever was installed in its home."""
        self.stop()
        for process in self.shims():
            process.kill()

    def shims(self):
        found = []
        for pid_file in self.home.glob(".local/share/gpufleet*/shim.pid"):
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):
                process = psutil.Process(int(pid_file.read_text()))
                found += [process] if str(self.home) in " ".join(process.cmdline()) else []
        return found

    def _environment(self):
        """sshd needs a user called sshd. nss_wrapper shows it one that the machine does not have."""
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        users, groups = self.folder / "passwd", self.folder / "group"
        users.write_text(
            f"{USER}:*:{os.getuid()}:{os.getgid()}::{self.home}:/bin/sh\nsshd:*:65534:65534::/:/bin/false\n"
        )
        groups.write_text(f"{USER}:*:{os.getgid()}:\n")
        [wrapper] = _UNPACKED.glob("usr/lib/*/libnss_wrapper.so")
        return {
            "LD_LIBRARY_PATH": str(wrapper.parent),
            "LD_PRELOAD": str(wrapper),
            "NSS_WRAPPER_PASSWD": str(users),
            "NSS_WRAPPER_GROUP": str(groups),
        }


@contextlib.contextmanager
def servers(folder):
    """Yields a function that starts one."""
    folders = (folder / f"server-{number}" for number in itertools.count())
    with contextlib.ExitStack() as stack:
        yield lambda *given, **variables: stack.enter_context(
            contextlib.closing(Sshd(next(folders), *given, **variables))
        )


@contextlib.contextmanager
def stalled_port():
    """A port that takes connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
