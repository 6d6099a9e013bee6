"""Reads files beneath a root. Paths are written without the leading slash, and nothing here raises."""

import os
import re
from pathlib import Path

MAX_FILE_BYTES = 4 * 2**20
_MAX_LINKS = 40


class Files:
    """Reads a file tree during one pass. It caches where links lead, so make a new one for each pass."""

    def __init__(self, root: Path) -> None:
        self._root = os.path.realpath(root)
        self._steps: dict[tuple[str, str], str] = {}
        self.is_real = self._root == "/"

    def read(self, path: str) -> str | None:
        """The file's text, stripped. None if it is absent or cannot be read."""
        try:
            return self._read_bytes(self.locate(path)).decode(errors="replace").strip(" \t\r\n\0")
        except (OSError, ValueError):
            return None

    def read_int(self, path: str, base: int = 10) -> int | None:
        try:
            return int(self.read(path) or "", base)
        except ValueError:
            return None

    def read_fields(self, path: str, separator: str | None) -> dict[str, str]:
        """A file of `key<separator>value` lines. A separator of None is any white space."""
        pairs = (line.split(separator, 1) for line in (self.read(path) or "").splitlines())
        return {pair[0].strip(): pair[1].strip() for pair in pairs if len(pair) == 2}

    def names(self, path: str, pattern: str = ".*") -> list[str]:
        """What a folder holds, with `card2` before `card10`. Empty if it cannot be listed.

        A capture keeps the names, so give a pattern for any folder where people choose them.
        """
        try:
            names = filter(re.compile(pattern).fullmatch, os.listdir(self.locate(path)))
        except (OSError, ValueError):
            return []
        return sorted(filter(str.isprintable, names), key=natural_order)

    def exists(self, path: str) -> bool:
        return os.path.exists(self.locate(path))

    def is_denied(self, path: str, *, write: bool = False) -> bool:
        """Whether the path is there and this user may not open it. It is not opened to find out."""
        return self.exists(path) and not os.access(self.locate(path), os.R_OK | (os.W_OK if write else 0))

    def resolve(self, path: str) -> str:
        """The path with every link followed, such as `sys/devices/pci0000:00/0000:00:02.0`."""
        return self.locate(path).removeprefix(self._root).lstrip("/")

    def link_name(self, path: str) -> str | None:
        """The last part of where a link leads, such as a device's driver. None if it is no link."""
        folder, _, name = path.rpartition("/")
        target = self._read_link(os.path.join(self.locate(folder), name))
        return os.path.basename(target) if target else None

    def locate(self, path: str) -> str:
        """Where the path is on this machine."""
        return self._walk(self._root, path, _MAX_LINKS)

    def _walk(self, here: str, path: str, links_left: int) -> str:
        for name in path.split("/"):
            if (here, name) not in self._steps:
                self._steps[here, name] = self._step(here, name, links_left)
            here = self._steps[here, name]
        return here

    def _step(self, folder: str, name: str, links_left: int) -> str:
        if name in ("", ".") or (name == ".." and folder == self._root):
            return folder
        if name == "..":
            return os.path.dirname(folder)
        path = os.path.join(folder, name)
        target = self._read_link(path)
        if target is None or not links_left:
            return path
        if not target.startswith("/"):
            return self._walk(folder, target, links_left - 1)
        # On a host that is mounted into a container, an absolute link means the host's root.
        beneath = self._walk(self._root, target, links_left - 1)
        return beneath if os.path.exists(beneath) else os.path.realpath(target)

    def _read_link(self, located: str) -> str | None:
        try:
            return os.readlink(located)
        except (OSError, ValueError):
            return None

    def _read_bytes(self, located: str) -> bytes:
        data = bytearray()
        descriptor = os.open(located, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            while len(data) < MAX_FILE_BYTES and (chunk := os.read(descriptor, 2**16)):
                data += chunk
        finally:
            os.close(descriptor)
        return bytes(data)


def natural_order(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"([0-9]+)", name)]
