"""`fleet -o csv`, and completion in a real shell."""

import asyncio
import csv
import os
import re
import subprocess
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from gpufleet_cli.text.spreadsheet import COLUMNS, escape_formulas
from tests.support import needs
from tests.support.processes import GPUFLEET
from tests.support.services import info_of
from tests.support.waiting import eventually


async def test_csv(run, services, inventory):
    assert (await run("fleet", "-o", "csv")).stdout == ",".join(COLUMNS) + "\n"
    info = info_of(name='=HYPERLINK("x")', count=2, hostname='a,"b"\n\x1b[2J')
    await inventory.add((await services.peer("watch", info=info)).address, "odd")
    await inventory.add((await services.peer()).address, "old")
    await inventory.when("odd", lambda instance: instance.HasField("info"))

    odd, old = csv.DictReader((await run("fleet", "-o", "csv")).stdout.splitlines())
    assert (odd["gpus"], odd["gpu_count"]) == ('\'=HYPERLINK("x"):?:2', "2")
    assert (odd["hostname"], odd["driver_version"]) == ('a,"b"\ufffd\ufffd[2J', "570.86.15")
    assert (old["name"], old["gpus"], old["gpu_count"]) == ("old", "", "")
    await run("fleet", "-o", "csv", "-w", status=2)


def test_the_columns_are_documented_in_order():
    section = (needs.PROJECT / "docs/metrics.md").read_text().partition("## CSV")[2]
    first_cells = "".join(re.findall(r"(?m)^\| (`[^|]+)\|", section.partition("\n## ")[0]))
    assert tuple(re.findall(r"`(\w+)`", first_cells)) == COLUMNS


@given(st.text('=+-@; "\t\r\n\x1ba1'))
def test_no_cell_is_a_formula(text):
    cell = escape_formulas(text)
    assert cell.isprintable()
    assert not any(part.lstrip(' "').startswith(tuple("=+-@")) for part in cell.split(";"))


def tab(shell, line):
    script = """eval "$(gpufleet completion bash)"
    COMP_WORDS=(gpufleet $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    _gpufleet_completion gpufleet; echo "${COMPREPLY[@]}" """
    environment = shell.environment | {"PATH": f"{Path(GPUFLEET).parent}:{os.environ['PATH']}"}
    command = [needs.program("bash"), "-c", script, "bash", line]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


async def test_bash_completes_names_and_is_silent_without_an_inventory(shell, services, inventory):
    assert await asyncio.to_thread(tab, shell, "host show gp") == []
    for name in ("gpu-1", "gpu-2", "cpu-1"):
        await inventory.add((await services.peer("watch")).address, name)
    shell.environment["GPUFLEET_SERVER"] = str(inventory.address)
    assert await eventually(lambda: asyncio.to_thread(tab, shell, "host show gp")) == ["gpu-1", "gpu-2"]


async def test_the_other_shells_have_scripts(run):
    assert "#compdef gpufleet" in (await run("completion", "zsh")).stdout
    assert "--command gpufleet" in (await run("completion", "fish")).stdout
    await run("completion", "csh", status=2)
