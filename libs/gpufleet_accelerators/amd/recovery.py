"""Finds the cards that amdgpu could not bring back from a reset or from sleep. KFD goes on listing them."""

import re

from gpufleet.common.v1.problem_pb2 import SEVERITY_ERROR, Problem
from gpufleet_accelerators.card_list import Card, CardList

# Only the card that led a reset of several says this, whichever of them failed.
_OUTCOME = "GPU reset end with ret"
# A ring's reset may fail and the whole card's still succeed, and "trying to resume" is not yet success.
_FAILURES = {
    "link to the bus": r"device lost from bus",
    "reset": rf"(?:GPU reset\([0-9]+\)|(?:ASIC|mode[12]) reset) failed|GPU Recovery Failed|{_OUTCOME}",
    "resume": r"amdgpu_device_ip_resume\w* failed|resume of IP block <\w+> failed|failed to resume",
}
_SUCCESS = (
    r"GPU reset\([0-9]+\) succeeded|recovered through reset|SMU is resumed successfully|Initialized amdgpu"
)
_LINES = re.compile(rf"amdgpu.*(?:{'|'.join(_FAILURES.values())})|{_SUCCESS}")
_ADDRESS = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b")


def check(card_list: CardList) -> None:
    """The kernel log is closed to most users. Then only a failure to wake from idle sleep can be seen."""
    cards = [card for card in card_list.with_driver if card.folder]
    if not cards:
        return
    failed = failures(card_list.machine.kernel_log(_LINES) or [])
    for card in cards:
        is_stuck = card_list.machine.read(f"{card.folder}/power/runtime_status") == "error"
        if step := failed.get(card.accelerator.pci_address, "resume" if is_stuck else None):
            card_list.report(_needs_reset(card, step), card)


def failures(lines: list[str]) -> dict[str, str]:
    """By address, the step that failed and that no success has followed."""
    failed: dict[str, str] = {}
    for line in lines:
        if not (address := _ADDRESS.search(line)):
            continue
        step = next((step for step, words in _FAILURES.items() if re.search(words, line)), None)
        if step is None:
            failed.pop(address[0], None)
        elif _OUTCOME not in line or "reset" not in failed.values():
            failed[address[0]] = step
    return failed


def _needs_reset(card: Card, step: str) -> Problem:
    return Problem(
        code="gpu_needs_reset",
        severity=SEVERITY_ERROR,
        message=f"{card.label} is down, because its {step} failed.",
        cause="amdgpu could not start it again. `sudo dmesg | grep amdgpu` has the details.",
        fix="Run `sudo reboot`. If it fails again, power off and check its cables and cooling."
        + (" `amdgpu.runpm=0` on the kernel command line keeps it awake." if step == "resume" else ""),
    )
