"""A private PostgreSQL server, on loopback, in a temporary folder."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support import needs
from tests.support.ports import free_address
from tests.support.waiting import until

# The server refuses to run as root.
_AS_USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}


def _programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return (found[-1] if found else Path(needs.program("initdb")).resolve()).parent


class Postgres:
    def __init__(self):
        self._programs = _programs()
        self.address = free_address()
        self.folder = Path(tempfile.mkdtemp(prefix="gpufleet-pg-"))
        if _AS_USER:
            shutil.chown(self.folder, _AS_USER["user"])
        initdb = [self._programs / "initdb", "--pgdata=data", "--username=gpufleet", "--auth=trust"]
        initdb += ["--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run(initdb, cwd=self.folder, check=True, capture_output=True, **_AS_USER)
        self.start()

    def start(self):
        host, port = self.address.split(":")
        # Without fsync it still keeps every commit through a crash of its own, as the machine lives on.
        settings = {"listen_addresses": host, "port": port, "unix_socket_directories": "", "fsync": "off"}
        command = [self._programs / "postgres", "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]
        with (self.folder / "log").open("a") as log:
            self.popen = subprocess.Popen(command, cwd=self.folder, stderr=log, **_AS_USER)
        until(self._is_ready)

    def stop(self, *, crash=False):
        """After a crash, the next start recovers from the write-ahead log."""
        self.popen.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.popen.wait(60)

    def close(self):
        self.stop(crash=True)
        shutil.rmtree(self.folder)

    def new_database(self):
        """The URL of an empty one."""
        name = f"fleet_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://gpufleet@{self.address}/{name}"

    def _is_ready(self):
        assert self.popen.poll() is None, (self.folder / "log").read_text()
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
