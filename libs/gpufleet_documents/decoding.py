"""Reads a text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

import json
from pathlib import Path

from gpufleet_documents.nodes import Place
from gpufleet_rpc.errors import FailedPreconditionError


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise FailedPreconditionError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise FailedPreconditionError(f"{path} is too large: the limit is {max_bytes:,} bytes.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, errors="replace")
        raise place_after(path, before).error("This is not UTF-8 text. Save the file as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def place_after(path: Path, text: str) -> Place:
    return Place(path, text.count("\n") + 1, len(text) - text.rfind("\n"))
