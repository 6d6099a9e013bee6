"""The docs' examples, run as they are written, but for the ports."""

import json
import os
import re
import subprocess
from pathlib import Path

import click

from gpufleet_accelerators.nvidia import slowdowns, start_failures
from gpufleet_cli.main import cli
from tests.support.docs import blocks
from tests.support.needs import PROJECT, program

PAGES = [PROJECT / "README.md", *(PROJECT / "docs").glob("*.md")]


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

    http, basic, reading, writing = (run("sh", "-e", "-c", block) for block in blocks("api.md", "sh"))
    listed, one = map(json.loads, http.splitlines())
    assert [each["name"] for each in listed["instances"]] == ["sim-h100-1", "sim-h100-2"]
    assert any(each.get("accelerator_summary") for each in json.loads(basic)["instances"])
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
    in_tables = {*slowdowns._SLOWDOWNS, *(code for code, *_ in start_failures._PROBLEMS.values())}
    assert in_tables | set(re.findall(r'\bcode(?:=|, [\w, ]+ = )"([a-z_]+)"', sources)) == set(documented)


def test_every_link_leads_somewhere():
    def resolves(page, link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
        return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]

    links = [(page, link) for page in PAGES for link in re.findall(r"]\((?!http)(.*?)\)", page.read_text())]
    assert [(page.name, link) for page, link in links if not resolves(page, link)] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {link for page, link in links if page == PAGES[0]}


def test_every_command_and_flag_is_documented():
    def commands(group, *path):
        context = click.Context(group)
        for name in group.list_commands(context):
            command = group.get_command(context, name)
            if isinstance(command, click.Group):
                yield from commands(command, *path, name)
            else:
                yield " ".join([*path, name]), command

    listed = (PROJECT / "docs/commands.md").read_text()
    written = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", "".join(page.read_text() for page in PAGES)))
    for name, command in commands(cli):
        assert re.search(rf"`{name}[ `]", listed), name
        flags = [each.opts for each in command.params if isinstance(each, click.Option) and not each.hidden]
        assert [spellings for spellings in flags if written.isdisjoint(spellings)] == [], name
