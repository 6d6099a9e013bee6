"""Folders as plain values: text is a file, None a folder and `Link` a link."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Link:
    target: str


def make(folder, entries):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in entries.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if value is None:
            path.mkdir(exist_ok=True)
        elif isinstance(value, Link):
            path.symlink_to(value.target)
        else:
            path.write_bytes(value if isinstance(value, bytes) else value.encode())
    return folder


def read(folder):
    """Of its folders, only the empty ones."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            name = str(path.relative_to(folder))
            if path.is_symlink():
                found[name] = Link(str(path.readlink()))
            elif path.is_file():
                found[name] = path.read_bytes().decode(errors="surrogateescape")
            elif not (path.is_dir() and any(path.iterdir())):
                found[name] = None
    return found
