"""`gpufleet detect`, `doctor` and `capture`, which inspect this machine's hardware.

They need no service, and change no state.
"""

import contextlib
import sys
from pathlib import Path

import click

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR
from gpufleet_accelerators import known_hardware
from gpufleet_accelerators.capture import capture as save_capture
from gpufleet_accelerators.detection import Detector, Snapshot
from gpufleet_accelerators.settings import Settings
from gpufleet_accelerators.use import unlisted
from gpufleet_cli import options
from gpufleet_cli.output import print_json, print_lines, print_message
from gpufleet_cli.text import host, words
from gpufleet_rpc.errors import GpufleetError, printable


@click.command()
@options.output
@options.detection
def detect(settings: Settings, output: str) -> None:
    """Show this host's accelerators and drivers."""
    snapshot = _detect(settings)
    if output == "json":
        print_message(snapshot.info)
    else:
        print_lines(host.report(snapshot.info, snapshot.health))


@click.command()
@options.output
@options.detection
def doctor(settings: Settings, output: str) -> None:
    """Explain this host's problems, and how to fix them.

    Exits with 1 if one of them is an error.
    """
    snapshot = _detect(settings)
    problems = snapshot.info.problems
    errors = sum(problem.severity == SEVERITY_ERROR for problem in problems)
    if output == "json":
        print_json(problems=problems, health=snapshot.health)
    else:
        found = f"{words.plural(len(problems), 'problem')}, {words.plural(errors, 'error')}"
        explanations = [line for problem in problems for line in (*host.explained(problem), "")]
        print_lines([*explanations, f"{_summary(snapshot.info)} {found if problems else 'No problems'}."])
    sys.exit(1 if errors else 0)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), default="gpufleet-capture")
@options.output
@options.detection
def capture(settings: Settings, folder: Path, output: str) -> None:
    """Save what detection reads, for a bug report.

    Host and user names, addresses and hardware ids are replaced. `--root FOLDER` replays it.
    """
    info = save_capture(settings, folder).info
    if output == "json":
        print_message(info)
    else:
        click.echo(f"Saved {folder}. {_summary(info)}")
        click.echo(f"Look it over before you share it. `gpufleet doctor --root {folder}` replays it.")


def _detect(settings: Settings) -> Snapshot:
    detector = Detector(settings)
    try:
        snapshot = detector.detect(_seen_by_the_shim(settings))
    finally:
        detector.stop()
    snapshot.info.problems.extend(unlisted.problems(snapshot.info, snapshot.usage))
    snapshot.info.problems.sort(key=lambda problem: -problem.severity)
    return snapshot


def _seen_by_the_shim(settings: Settings) -> InstanceInfo | None:
    with contextlib.suppress(GpufleetError):
        known = known_hardware.load(settings.state_dir)
        if known.root == str(settings.root):
            return known.info
    return None


def _summary(info: InstanceInfo) -> str:
    gpus = words.gpus(info)
    if not info.accelerators:
        return "This host has no accelerators." if gpus == words.NONE else "Its accelerators are unknown."
    driver = words.drivers(info)
    return printable(
        f"This host lists {gpus}, with {'no driver' if driver == words.NONE else f'driver {driver}'}."
    )
