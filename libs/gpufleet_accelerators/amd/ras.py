"""Health checks on amdgpu's error counters, which cards with ECC have."""

import re

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, SEVERITY_WARNING, Problem
from gpufleet_accelerators import checks
from gpufleet_accelerators.card_list import Card
from gpufleet_accelerators.checks import Check

_RESET = "Stop its work and run `sudo amd-smi reset --gpureset --gpu all`, or reboot."


def _judge_counts(label: str, counts: str) -> Problem | None:
    uncorrectable = re.search(r"(?m)^ue: *([0-9]+)", counts)
    if uncorrectable is None:
        raise ValueError(counts)
    return checks.uncorrectable_errors(label, "Run `sudo reboot`.") if int(uncorrectable[1]) else None


def _judge_bad_pages(label: str, pages: str) -> Problem | None:
    """A line ends in R if the page is retired, P if it will be, and F if that failed."""
    states = {line.rpartition(":")[2].strip() for line in pages.splitlines()}
    if "F" in states:
        return Problem(
            code="page_retirement_failed",
            severity=SEVERITY_ERROR,
            message=f"{label} has a bad page of memory that it could not retire.",
            cause="Its memory is failing, and the page may still be handed to a program.",
            fix=f"{_RESET} If the page is still not retired, have the card replaced.",
        )
    if "P" in states:
        return Problem(
            code="page_retirement_pending",
            severity=SEVERITY_WARNING,
            message=f"{label} has a bad page of memory that waits to be retired.",
            cause="The page had an error and is still in use.",
            fix=_RESET,
        )
    if states - {"R"}:
        raise ValueError(pages)
    return None


def _has_counters(card: Card) -> bool:
    # A virtual function's counters are its host's, and the MI25 is older than they are.
    gpu = card.accelerator
    return gpu.name.startswith("MI") and gpu.name != "MI25" and not gpu.virtual


CHECKS = (
    Check("ras", r".*_err_count", _judge_counts, ("ras",), _has_counters),
    Check("bad_pages", "gpu_vram_bad_pages", _judge_bad_pages, ("ras",), _has_counters),
)
