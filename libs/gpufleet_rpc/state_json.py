"""Saves and loads dataclasses as JSON files with a format version."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from gpufleet_rpc import state_files
from gpufleet_rpc.errors import FailedPreconditionError

_Stored = TypeVar("_Stored")


def save(path: Path, stored: object, file_format: int) -> None:
    state_files.write_durably(
        path, json.dumps({"format": file_format, **vars(stored)}, default=vars).encode()
    )


def load(path: Path, kind: type[_Stored], file_format: int) -> _Stored | None:
    """None if there is no file. Fields with defaults may be absent. `__post_init__` may raise ValueError."""
    try:
        stored = json.loads(path.read_bytes())
        if _read(stored.get("format", 1), int) > file_format:
            raise FailedPreconditionError(f"{path} was written by a newer gpufleet. Upgrade this one.")
        return typing.cast(_Stored, _read(stored, kind))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FailedPreconditionError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise state_files.DamagedError(path) from None


def _read(value: Any, kind: Any) -> Any:
    shape, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return value
    if shape is types.UnionType:
        return None if value is None else _read(value, parts[0])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        stored = _read(value, dict[str, Any])
        present = (field for field in dataclasses.fields(kind) if field.name in stored)
        return kind(**{field.name: _read(stored[field.name], field.type) for field in present})
    if shape is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if type(value) is not shape or shape is float:
        raise TypeError
    if shape is list:
        return [_read(item, parts[0]) for item in value]
    if shape is dict:
        return {_read(key, str): _read(item, parts[1]) for key, item in value.items()}
    # JSON can spell half a character, which no message can carry.
    return value.encode().decode() if shape is str else value
