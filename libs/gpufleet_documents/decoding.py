"""From a file's bytes to its text, whichever editor saved it."""

import codecs
from pathlib import Path

from gpufleet_documents.nodes import Place
from gpufleet_rpc.errors import FailedPreconditionError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise FailedPreconditionError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise FailedPreconditionError(f"{path} is too large: the limit is {max_bytes:,} bytes.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, errors="replace")
        raise place_after(path, before).error("This is not UTF-8 text. Save the file as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def place_after(path: Path, text: str) -> Place:
    return Place(path, text.count("\n") + 1, len(text) - text.rfind("\n"))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if data[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if data[1:2] == b"\0" else "utf-8"
