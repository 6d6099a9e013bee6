"""Compose files to read, and real Docker Compose to read them too."""

import json
import subprocess
from pathlib import Path

from google.protobuf.json_format import MessageToDict

import gpufleet_compose
from tests.support import needs

STACKS = Path(__file__).parents[1] / "compose/stacks"
STACK_NAMES = sorted(path.name for path in STACKS.iterdir())


def real_compose(folder, *arguments, environment=None):
    """Unless `environment` names an engine, it is pointed at a socket that is not there."""
    isolated = {"DOCKER_HOST": f"unix://{folder}/no.sock", "DOCKER_CONFIG": str(folder / "no-config")}
    done = subprocess.run(
        [needs.program("docker-compose"), *arguments],
        cwd=folder,
        env=isolated | (environment or {}),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def real_services(folder, environment=None):
    """Compose writes each `$` twice, so that its output is a Compose file again."""
    output = real_compose(folder, "config", "--format", "json", environment=environment)
    return json.loads(output.replace("$$", "$"))["services"]


def body(service):
    return MessageToDict(service.engine_config)


def variables(service):
    return dict(line.split("=", 1) for line in body(service).get("Env", ()) if "=" in line)


def claims(service):
    """Each as its spec, then `all` or its ids."""
    requests = [claim.request for claim in service.gpus]
    return [" ".join([each.spec, *each.accelerator_ids, "all" * each.all]).strip() for each in requests]


class Folder:
    """The working folder."""

    def __init__(self, path):
        self.path = path

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))
        return Path(name)

    def load(self, content=None, *, environment=None, **options):
        if content is not None:
            self.write("compose.yaml", content)
        return gpufleet_compose.load(environment=environment or {}, **options)

    def load_service(self, keys, rest="", **options):
        """`keys` stand on line 4, in the service `app`."""
        lines = "".join(f"    {line}\n" for line in keys.splitlines())
        return self.load(f"services:\n  app:\n    image: busybox\n{lines}{rest}", **options)

    def service(self, keys, rest="", **options):
        return self.load_service(keys, rest, **options).project.services[0]
