"""The file that says who holds which accelerator."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_rpc.state_files import write_durably

FILE_NAME = "holds.json"
FORMAT = 1
# The key of a cordon on the whole host.
HOST = ""
ANSWER_SECONDS = 7 * 24 * 3600
MAX_ANSWERS = 2000


class DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Hold:
    owner: str
    keys: list[str]
    create_time: float
    expire_time: float | None = None


@dataclass(frozen=True)
class Answer:
    """How a request ended, so that a late or repeated copy of it changes nothing."""

    time: float
    # What was allocated, and has been given back since.
    hold: Hold | None = None
    # The status and the message of a refusal.
    refusal: list[str] | None = None


@dataclass
class Book:
    allocations: dict[str, Hold] = field(default_factory=dict)
    projects: dict[str, Hold] = field(default_factory=dict)
    # The reason, by key.
    cordons: dict[str, str] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)

    def copy(self) -> "Book":
        return Book(dict(self.allocations), dict(self.projects), dict(self.cordons), dict(self.answers))

    def answer(self, request_id: str, hold: Hold | None = None, refusal: list[str] | None = None) -> None:
        now = time.time()
        recent = [item for item in self.answers.items() if item[1].time > now - ANSWER_SECONDS]
        self.answers = dict([*recent, (request_id, Answer(now, hold, refusal))][-MAX_ANSWERS:])


def load(state_dir: Path) -> Book:
    path = state_dir / FILE_NAME
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise FailedPreconditionError(f"{path} was written by a newer gpufleet. Upgrade this one.")
        return Book(
            {name: _hold(each) for name, each in stored["allocations"].items()},
            {name: _hold(each) for name, each in stored["projects"].items()},
            {key and _key(key): str(reason) for key, reason in stored["cordons"].items()},
            {
                name: Answer(float(each["time"]), each["hold"] and _hold(each["hold"]), each["refusal"])
                for name, each in stored["answers"].items()
            },
        )
    except FileNotFoundError:
        return Book()
    except OSError as error:
        raise FailedPreconditionError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedError from error


def save(state_dir: Path, book: Book) -> None:
    try:
        write_durably(
            state_dir / FILE_NAME, json.dumps({"format": FORMAT, **vars(book)}, default=vars).encode()
        )
    except OSError as error:
        raise FailedPreconditionError(f"The shim cannot save who holds what: {error.strerror}.") from None


def _hold(stored: dict[str, Any]) -> Hold:
    expire_time = stored["expire_time"] and float(stored["expire_time"])
    return Hold(
        str(stored["owner"]), list(map(_key, stored["keys"])), float(stored["create_time"]), expire_time
    )


def _key(text: str) -> str:
    _hardware_id, _address, _partition, _own_id = json.loads(text)
    return text
