"""What running containers see after `gpufleet deploy`, against what they see after `docker-compose up`."""

import asyncio
import contextlib
import subprocess

import pytest

from tests.support.compose_files import real_compose
from tests.support.docker import private_engine
from tests.support.processes import Shell
from tests.support.projects import engines as engines
from tests.support.projects import fleet as fleet
from tests.support.remote import RemoteFleet, write

pytestmark = pytest.mark.xdist_group("compose")

FILES = {
    "app/compose.yaml": """
        include: [store/compose.yaml]
        services:
          web:
            extends: {file: idle.yaml, service: idle}
            image: !reset null
            build:
              context: image
              dockerfile: Dockerfile.web
              target: served
              args: [FLAVOUR, SIZE=large]
              labels: {built: here}
            profiles: ["", full]
            env_file: web.env
            environment: [PLAIN=$$HOME, TOKEN]
            label_file: web.labels
            links: ["store:database"]
            volumes_from: [store]
            volumes:
              - ./site:/seen/site:ro
              - ./site/run.sh:/seen/run.sh
              - ./cache:/seen/cache
              - ${WEIGHTS:-$HOME/weights}:/seen/weights:ro
            configs:
              - {source: inline, target: /seen/inline.ini, uid: "7", gid: "8", mode: 0640}
              - {source: file, target: /seen/file.ini}
            secrets: [token, key]
        configs:
          inline: {content: "flavour = ${FLAVOUR}\\n"}
          file: {file: settings.ini}
        secrets:
          token: {environment: TOKEN}
          key: {file: key.txt}
        """,
    "app/idle.yaml": "services: {idle: {image: busybox, command: sleep 600 && no, stop_signal: SIGKILL}}",
    "app/.env": "FLAVOUR=mint\nTOKEN='t0ken $x'",
    "app/web.env": 'GREETING="hello ${FLAVOUR}"',
    "app/web.labels": "team=gpu",
    "app/settings.ini": "level = 1",
    "app/key.txt": "key",
    "app/site/run.sh": "#!/bin/sh",
    "app/site/pages/index.html": "<p>é</p>",
    "app/image/.dockerignore": "*.log",
    "app/image/main.py": "print()",
    "app/image/ignored.log": "noise",
    "app/image/Dockerfile.web": """
        FROM busybox AS served
        ARG FLAVOUR
        ARG SIZE=small
        ENV BUILT=$FLAVOUR-$SIZE
        COPY . /seen/built
        FROM served
        ENV BUILT=too-far
        """,
    "app/store/.env": "ROLE=store",
    "app/store/seed/rows.csv": "1,2",
    "app/store/compose.yaml": """
        services:
          store:
            extends: {file: ../idle.yaml, service: idle}
            environment: [ROLE]
            volumes: [data:/seen/data, ./seed:/seen/seed]
        volumes: {data: }
        """,
    "weights/model.bin": "weights",
}
# The store goes first, so that the other finds what it wrote.
PROBES = {
    "app-store-1": "echo written > /seen/data/row; echo written > /seen/seed/new",
    "app-web-1": "ping -c1 -W5 database | head -1 | grep -o 'PING database'; ls /run/secrets",
}
LOOK = """
    env | grep -v -e ^HOSTNAME= -e _VISIBLE_DEVICES= | sort
    tr '\\0' ' ' < /proc/1/cmdline; echo
    for path in $(find /seen /run/secrets 2>/dev/null | sort); do
        stat -c '%n %F %a %u:%g' $path
        touch -c $path 2>/dev/null || echo $path is read-only
        if [ -f $path ]; then cat $path; echo; fi
    done
    """


def write_files(home):
    write(home, **FILES)
    (home / "app/site/run.sh").chmod(0o755)
    (home / "app/key.txt").chmod(0o600)
    return home / "app"


def seen_on(engine):
    seen = []
    for name, probe in PROBES.items():
        command = [engine.client, "exec", name, "sh", "-c", f"{probe}\n{LOOK}"]
        done = subprocess.run(command, env=engine.environment, capture_output=True, text=True, check=True)
        labels = engine.inspect(name)["Config"]["Labels"].items()
        own = [f"{key}={value}" for key, value in labels if not key.startswith(("gpufleet.", "com.docker."))]
        seen += [name, *done.stdout.splitlines(), *sorted(own)]
    assert engine.names() == list(PROBES)
    return seen


@pytest.fixture(scope="module")
def seen_under_compose(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with private_engine() as engine:
        # Compose has no buildx here, so it builds as the engine did before BuildKit.
        environment = engine.environment | {"HOME": str(home), "DOCKER_BUILDKIT": "0"}
        real_compose(write_files(home), "up", "--detach", environment=environment)
        seen = seen_on(engine)
    expected = {
        "PING database",
        "BUILT=mint-large",
        "written",
        "/seen/site is read-only",
        "flavour = mint",
        "team=gpu",
        "weights",
    }
    assert expected <= set(seen)
    return seen


async def test_on_the_callers_own_machine(seen_under_compose, fleet, engines, tmp_path, monkeypatch):
    engine = await asyncio.to_thread(engines.__getitem__, "here")
    await asyncio.to_thread(engine.allow_builds, monkeypatch)
    await fleet.host("here")
    fleet.shell.environment["HOME"] = str(tmp_path / "home")
    folder = write_files(tmp_path / "home")
    await fleet.run("deploy", "-y", "-f", str(folder / "compose.yaml"))
    assert await asyncio.to_thread(seen_on, engine) == seen_under_compose
    assert (folder / "store/seed/new").exists()


def test_on_a_host_that_shares_no_folder(seen_under_compose, engines, tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        remote = RemoteFleet(shell, engines)
        remote.add_host("far")
        folder = write_files(remote.laptop)
        remote.admin.run("deploy", "-y", cwd=folder)
        # A folder that is made on the host is open to whichever user the container runs as.
        opened = [line.replace("/cache directory 755", "/cache directory 777") for line in seen_under_compose]
        assert seen_on(engines["far"]) == opened
        assert not (folder / "store/seed/new").exists()
