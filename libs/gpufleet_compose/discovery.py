"""Finds a project's files, variables and name when the user does not give them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpufleet_compose import env_files
from gpufleet_compose.context import Context, HomePath, WorkingPath
from gpufleet_compose.interpolation import interpolated
from gpufleet_compose.values import entries, spelt
from gpufleet_documents import Node, Place
from gpufleet_rpc.errors import FailedPreconditionError

MAX_NAME_LENGTH = 63
_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDE_NAMES = tuple(
    f"{stem}.override.{end}" for stem in ("compose", "docker-compose") for end in ("yml", "yaml")
)
_LOCAL_FOLDERS = {"HOME": HomePath, "PWD": WorkingPath}
_NAME_RULE = f"up to {MAX_NAME_LENGTH} lower-case letters, digits, `-` and `_`, with a letter or digit first"


def open_context(
    files: Sequence[Path], named_env_files: Sequence[Path], environment: Mapping[str, str]
) -> Context:
    """It has no files if none is named, and the working folder has none."""
    marked = {name: kind(environment[name]) for name, kind in _LOCAL_FOLDERS.items() if name in environment}
    context = Context({**environment, **marked}, list(files))
    named_env_files = named_env_files or [*map(Path, listed(environment, "COMPOSE_ENV_FILES"))]
    context.variables = with_env_files(
        context.variables, named_env_files or dot_env(files[0].parent if files else Path()), context
    )
    if not files:
        context.files = [*map(Path, listed(context.variables, "COMPOSE_FILE", ":"))] or _usual_files(context)
        if not named_env_files and context.files and context.files[0].parent != Path():
            context.variables = with_env_files(context.variables, dot_env(context.files[0].parent), context)
    return context


def listed(variables: Mapping[str, str], name: str, separator: str = ",") -> list[str]:
    return [piece.strip() for piece in variables.get(name, "").split(separator) if piece.strip()]


def project_name(chosen: str | None, documents: list[Node], context: Context) -> str:
    if chosen := chosen or context.variables.get("COMPOSE_PROJECT_NAME"):
        if chosen != _normalized(chosen) or len(chosen) > MAX_NAME_LENGTH:
            raise FailedPreconditionError(f"The project's name must be {_NAME_RULE}.")
        return chosen
    written = [
        interpolated(node, context.scope(node), context)
        for document in documents
        if (node := entries(document).get("name"))
    ]
    names = [context.folder.name, *(spelt(node) for node in written if node.value)]
    name = _normalized(names[-1])
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise (written or documents)[-1].place.error(f"The project needs a `name` of {_NAME_RULE}.")
    return name


def _normalized(name: str) -> str:
    return re.sub(r"[^a-z0-9_-]", "", name.lower()).lstrip("_-")


def dot_env(folder: Path) -> list[Path]:
    # A folder of that name is someone's virtual environment.
    path = folder / ".env"
    return [path] if os.access(path, os.F_OK) and not path.is_dir() else []


def with_env_files(variables: Mapping[str, str], paths: Sequence[Path], context: Context) -> dict[str, str]:
    """`variables` beat those of the files."""
    found: dict[str, str] = {}
    for path in paths:
        found |= env_files.read(path, {**found, **variables}, context)
    return {**found, **variables}


def _usual_files(context: Context) -> list[Path]:
    mains, overrides = (
        [Path(n) for n in names if Path(n).is_file()] for names in (_FILE_NAMES, _OVERRIDE_NAMES)
    )
    if not mains:
        return []
    for unread in mains[1:] + overrides[1:]:
        context.warn(Place(unread, 1, 1), "This file is not read, as one of its kin is. Name it with -f.")
    return mains[:1] + overrides[:1]
