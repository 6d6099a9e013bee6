"""The settings of detection."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """Where detection looks, who runs its tools, and how long they may take."""

    root: Path = Path("/")
    # The disk that is reported is the one that holds this folder, which need not exist.
    state_dir: Path = Path("/")
    probe_user: str | None = None
    allow_integrated: bool = False
    docker_host: str | None = None
    tool_seconds: float = 15.0
    total_seconds: float = 25.0
