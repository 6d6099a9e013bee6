"""Runs a deployment's containers as processes, with the commands and variables that its files give them.

Only places change: a volume becomes a folder, and a listening port or a service's name a port on loopback.
"""

import re
import socket
import ssl
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psycopg

from tests.support.needs import PROJECT
from tests.support.ports import free_address
from tests.support.processes import Process
from tests.support.waiting import until

NODE_IP = "192.0.2.7"
_PLACE = re.compile(r"([\w.]+):(741[012]|5432)\b")
_PATH = re.compile(r"(?:^|(?<==)|(?<=unix:)|(?<=unix://))(/[^/].*)")


def instructions(word):
    """The arguments of the Dockerfile's lines that start with the word."""
    return [line.split() for line in re.findall(rf"(?m)^{word} (.*)", (PROJECT / "Dockerfile").read_text())]


def make_secrets():
    made = subprocess.run([PROJECT / "deploy/make-secrets"], check=True, capture_output=True, text=True)
    return dict(line.split("=") for line in made.stdout.splitlines())


@dataclass
class Container:
    arguments: list[str]
    variables: dict[str, str]
    # From a path in the container to a folder here.
    mounts: dict[str, Path]
    # From its own ports to addresses here. The containers of a pod share them.
    ports: dict[str, str] = field(default_factory=lambda: defaultdict(free_address))


class Site:
    def __init__(self, folder, postgres):
        self.folder = folder
        # From `name:port`, as other containers write it, to an address here.
        self.services = {}
        self._postgres = postgres
        self._database = None
        self._processes = []

    def volume(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def serve_database(self, name, variables, check):
        """As the postgres image does: a user and a database of one name, and nothing without the password."""
        self.services[name] = self._postgres.address
        url = self._postgres.new_database()
        user, database = variables["POSTGRES_USER"], url.rpartition("/")[2]
        self._database = f"postgresql://{user}@{name}/{user}", url
        rules = self._postgres.folder / "data/pg_hba.conf"
        rules.write_text(f"host {database} all 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"ALTER ROLE {user} PASSWORD '{variables['POSTGRES_PASSWORD']}'")
            connection.execute("SELECT pg_reload_conf()")
        program, *flags = (each.replace("5432", self._postgres.address.split(":")[1]) for each in check)
        subprocess.run(
            [Path(self._postgres.popen.args[0]).with_name(program), *flags], check=True, capture_output=True
        )

    def start(self, container, **variables):
        [[entrypoint]] = instructions("ENTRYPOINT")
        command = self._command(container, [entrypoint.strip('["]'), *container.arguments])
        prefix = self.folder / f"process-{len(self._processes)}"
        self._processes.append(Process(command, self._environment(container) | variables, prefix))
        return self._processes[-1]

    def execute(self, container, *command, **variables):
        environment = self._environment(container) | variables
        command = self._command(container, command)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)

    def wait_until_healthy(self, container, process, check):
        process.wait_for('"listening"')
        checked = self.execute(container, *check)
        assert checked.returncode == 0, checked.stderr

    def prove_name(self, service, authority):
        """Processes dial 127.0.0.1, where containers need the certificate to hold the service's name."""
        host, port = self.services[service].split(":")
        tls = ssl.create_default_context(cafile=authority)
        tls.set_alpn_protocols(["h2", "http/1.1"])
        with socket.create_connection((host, port)) as connection:
            tls.wrap_socket(connection, server_hostname=service.partition(":")[0]).close()

    def close(self):
        for process in self._processes:
            process.popen.kill()
            process.popen.wait()

    def _command(self, container, words):
        program, *arguments = words
        return [Path(sys.executable).with_name(program), *(self._here(container, each) for each in arguments)]

    def _environment(self, container):
        of_image = dict(pair.split("=") for line in instructions("ENV") for pair in line)
        given = {name: value for name, value in (of_image | container.variables).items() if name != "PATH"}
        return {name: self._here(container, value) for name, value in given.items()}

    def _here(self, container, text):
        def place(match):
            is_own = match[1] in ("0.0.0.0", "127.0.0.1", NODE_IP)
            return container.ports[match[2]] if is_own else self.services[match[0]]

        def path(match):
            *_, source, target = instructions("COPY")[-1]
            mounts = {target: PROJECT / source, **container.mounts}
            [mount] = (each for each in mounts if Path(match[0]).is_relative_to(each))
            return str(mounts[mount] / Path(match[0]).relative_to(mount))

        if text.startswith("postgresql:"):
            return dict([self._database])[text]
        return _PATH.sub(path, _PLACE.sub(place, text))


def finished(process):
    assert process.popen.wait(100) == 0, process.stderr
    return process.stdout


def until_online(read_instances, count):
    def online():
        found = [each for each in read_instances() if each["status"] == "INSTANCE_STATUS_ONLINE"]
        return found if len(found) == count else None

    return until(online)
