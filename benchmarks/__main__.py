"""`python -m benchmarks [NAME...]`. Exits with 1 if a target is missed."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks import applying, choosing, listing, offers, running, shim
from benchmarks.harness import Bench, Result

BENCHMARKS = {
    "call": shim.call,
    "choosing": choosing.four_of_sixteen,
    "rest": shim.at_rest,
    "cli": listing.cli,
    "gateway": listing.gateway,
    "offers": offers.first_page,
    "run": running.local_image,
    "apply": applying.again,
}
_ROW = "{:38}{:>12}  {:28}{:>7}{:>8}  {}"


def row(result: Result) -> str:
    return _ROW.format(
        result.what,
        f"{result.measured:.4g} {result.unit}",
        f"{result.baseline:.4g} {result.unit}, {result.baseline_name}",
        f"{result.ratio:.3g}",
        f"{result.target:g}",
        "met" if result.ratio <= result.target else "MISSED",
    )


def main(names: list[str]) -> int:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    print(_ROW.format("WHAT", "MEASURED", "BASELINE", "RATIO", "TARGET", "").rstrip())
    missed = False
    for name in names or BENCHMARKS:
        try:
            with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
                for result in BENCHMARKS[name](Bench(Path(folder), stack)):
                    print(row(result), flush=True)
                    missed |= result.ratio > result.target
        except (pytest.skip.Exception, pytest.fail.Exception) as absence:
            # Some start the tests' own sshd or engine.
            print(f"{name}: skipped, {absence}", flush=True)
    return int(missed)


sys.exit(main(sys.argv[1:]))
