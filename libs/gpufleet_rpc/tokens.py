"""Generates, stores and hashes the secrets of access tokens."""

import hashlib
import os
import re
from pathlib import Path

from gpufleet_rpc import state_files

_PREFIX = "gpufleet_"


def new_secret() -> str:
    return f"{_PREFIX}{os.urandom(24).hex()}"


def new_file() -> bytes:
    return f"{new_secret()}\n".encode()


def read_or_make(path: Path) -> str:
    return state_files.read_or_make_checked(path, new_file, _is_whole, "a new token is then made").decode()


def sha256(secret: str) -> str:
    """A secret is long and random, so a fast hash keeps it as safe as a slow one would."""
    return hashlib.sha256(secret.strip().encode()).hexdigest()


def _is_whole(data: bytes) -> bool:
    """The user may have written one. What is left of a truncated one of ours could be guessed."""
    secret = data.decode(errors="replace").strip()
    is_truncated = _PREFIX.startswith(secret) or re.fullmatch(rf"{_PREFIX}[0-9a-f]{{0,47}}", secret)
    return secret.isascii() and secret.isprintable() and not is_truncated
