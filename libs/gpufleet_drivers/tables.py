"""Looks up NVIDIA's driver, CUDA and architecture tables in nvidia.toml, which is read on first use."""

import functools
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from gpufleet_drivers.versions import Version, numbers


class Architecture(NamedTuple):
    """An NVIDIA GPU architecture: its compute capabilities, and the CUDA and drivers that support it."""

    name: str
    first: str
    below: str
    first_cuda: str
    models: Sequence[str]
    last_cuda_major: int | None = None
    last_branch: int | None = None


@functools.cache
def _data() -> dict[str, Any]:
    import tomllib

    return tomllib.loads(Path(__file__).with_name("nvidia.toml").read_text())


@functools.cache
def least_drivers() -> dict[Version, str]:
    """By CUDA release, oldest first."""
    return dict(sorted((numbers(cuda), driver) for cuda, driver in _data()["least_driver"].items()))


@functools.lru_cache(maxsize=1024)
def highest_cuda(driver: Version, claimed: Version) -> Version:
    """The newest release that a Linux driver supports. Empty if that is unknown.

    The claim is that of whichever libcuda was found. It may be a leftover or `cuda-compat`'s, while a
    container gets the driver's own. So it counts only for what the table does not rule out.
    """
    floors = {cuda: numbers(least) for cuda, least in least_drivers().items()}
    listed = max((cuda for cuda, floor in floors.items() if floor <= driver), default=())
    is_ruled_out = any(cuda <= claimed and floor[:1] > driver[:1] for cuda, floor in floors.items())
    return listed if is_ruled_out else max(listed, claimed)


def has_minor_version_compatibility(driver: Version, cuda: Version) -> bool:
    least = _data()["minor_version_from"].get(str(cuda[0]))
    return bool(least) and driver >= numbers(least)


def has_forward_compatibility(driver: Version, cuda: Version) -> bool:
    """NVIDIA makes the package for long-term and production branches only."""
    least = _data()["forward_from"].get(str(cuda[0]))
    return bool(least) and driver >= numbers(least) and str(driver[0]) in _data()["end_of_life"]


def architecture(capability: str, model: str) -> Architecture | None:
    known = (Architecture(**row) for row in _data()["architectures"])
    if version := numbers(capability):
        return next((row for row in known if numbers(row.first) <= version < numbers(row.below)), None)
    return next((row for row in known if model in row.models), None)


def end_of_life(driver: Version, today: date) -> str | None:
    """In words, for a Linux driver whose branch is known to have ended."""
    if not driver:
        return None
    branch, months = driver[0], _data()["end_of_life"]
    if month := months.get(str(branch)):
        return f"Branch R{branch} reached its end of life in {month}." if month < f"{today:%Y-%m}" else None
    branches = [numbers(driver)[0] for driver in least_drivers().values()]
    if branch < max(branches):
        return f"Branch R{branch} is past its end of life: newer branches have replaced it."
    return None
