"""Decides whether a GPU and its driver can run programs built with a given version of CUDA."""

import enum
import functools
from typing import NamedTuple

from gpufleet_drivers import tables
from gpufleet_drivers.platforms import NVIDIA, Platform
from gpufleet_drivers.versions import Version, cuda_text, numbers


class Fit(enum.IntEnum):
    """How compatible a platform is with a version of CUDA, best first.

    Each name is one of the API's `Fit`.
    """

    RUNS = enum.auto()
    MINOR_VERSION = enum.auto()
    FORWARD = enum.auto()
    UNKNOWN = enum.auto()
    CANNOT = enum.auto()


class Verdict(NamedTuple):
    """The result of a compatibility check, with its reason and the minimum driver version, if any."""

    fit: Fit
    # A clause, without a capital or a full stop.
    reason: str
    least_driver: str = ""


NOT_NVIDIA = Verdict(Fit.CANNOT, "CUDA needs an NVIDIA GPU")


@functools.lru_cache(maxsize=4096)
def judge(platform: Platform, cuda: Version) -> Verdict:
    if platform.vendor != NVIDIA:
        return NOT_NVIDIA
    has, least = platform.cuda, tables.least_drivers().get(cuda)
    if has < cuda and not least:
        return beyond_tables(platform, cuda)
    if limit := too_new_for_card(platform, cuda) or _too_old_for_card(platform, cuda):
        return limit
    if has >= cuda or not least:
        return Verdict(Fit.RUNS, platform.driver_in_words)
    driver = platform.linux_driver
    if not has and not driver:
        return Verdict(Fit.UNKNOWN, "the driver's highest CUDA version is unknown")
    if tables.has_minor_version_compatibility(driver, cuda) if driver else has[0] == cuda[0]:
        fit = Fit.MINOR_VERSION
    elif platform.is_jetson or (
        "tesla" in platform.brands and tables.has_forward_compatibility(driver, cuda)
    ):
        fit = Fit.FORWARD
    else:
        fit = Fit.CANNOT
    return Verdict(fit, platform.driver_in_words, platform.upgrade_to(least))


def beyond_tables(platform: Platform, cuda: Version) -> Verdict:
    reason = f"CUDA {cuda_text(cuda)} is not in gpufleet's tables, and {platform.driver_in_words}"
    return Verdict(Fit.UNKNOWN, reason)


def too_new_for_card(platform: Platform, cuda: Version) -> Verdict | None:
    card = platform.architecture
    if card and card.last_cuda_major and cuda[0] > card.last_cuda_major:
        return Verdict(Fit.CANNOT, f"the last CUDA for {card.name} GPUs is {card.last_cuda_major}.x")
    return None


def _too_old_for_card(platform: Platform, cuda: Version) -> Verdict | None:
    card = platform.architecture
    if card and cuda < numbers(card.first_cuda):
        reason = f"the first CUDA for {card.name} GPUs is {card.first_cuda}, unless a program carries PTX"
        return Verdict(Fit.CANNOT, reason)
    return None
