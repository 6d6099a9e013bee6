"""The docs' examples, run as they are written, but for the ports."""

import json
import os
import re
import subprocess
from pathlib import Path

from tests.support.needs import PROJECT, program


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (PROJECT / "docs" / page).read_text())


def test_the_api_page(shell, tree):
    up = shell.up("--demo", "--root", tree.root)
    places = {
        "7410": up.places["JSON"].split("/")[2],
        "7411": up.places["Inventory"],
        "7412": up.places["Shim"],
    }
    folders = [Path(program(name)).parent for name in ("grpcurl", "curl")]
    environment = shell.environment | {
        "PATH": ":".join(map(str, [*folders, os.environ["PATH"]])),
        "no_proxy": "*",
    }

    def run(*command):
        *program, text = command
        text = re.sub(r"127\.0\.0\.1:(741[012])", lambda match: places[match[1]], text)
        done = subprocess.run([*program, text], env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    http, reading, writing = (run("sh", "-e", "-c", block) for block in blocks("api.md", "sh"))
    listed, one = map(json.loads, http.splitlines())
    assert [each["name"] for each in listed["instances"]] == ["sim-h100-1", "sim-h100-2"]
    assert one["gpu_driver"]["version"] == "6.12.12"
    for expected in ("gpufleet.shim.v1.HealthService", "shim_version", "HEALTH_STATUS_", "SERVING", "MI300X"):
        assert expected in reading.replace("shimVersion", "shim_version")
    assert ('"name": "gpu-7"' in writing, writing.strip().endswith("{}")) == (True, True)


def test_every_problem_code_is_documented():
    sources = "".join(
        path.read_text() for folder in ("libs", "services") for path in (PROJECT / folder).rglob("*.py")
    )
    documented = re.findall(
        r"(?m)^\| `(\w+)` \| (?:error|warning|info)",
        "".join(page.read_text() for page in (PROJECT / "docs").glob("*.md")),
    )
    assert set(re.findall(r'\bcode="([a-z_]+)"', sources)) == set(documented)
