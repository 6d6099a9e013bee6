"""The file in which a shim remembers its host's hardware across restarts."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_rpc.state_files import write_durably

FILE_NAME = "hardware.json"
FORMAT = 1


class DamagedError(Exception):
    pass


@dataclass
class KnownHardware:
    root: str = ""
    info: InstanceInfo = field(default_factory=InstanceInfo)
    # The replies of the latest AcceptChanges calls, by request id.
    accepted: dict[str, list[str]] = field(default_factory=dict)


def load(state_dir: Path) -> KnownHardware:
    path = state_dir / FILE_NAME
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise FailedPreconditionError(f"{path} was written by a newer gpufleet. Upgrade this one.")
        info = InstanceInfo.FromString(base64.b64decode(stored["info"], validate=True))
        accepted = {request: list(map(str, ids)) for request, ids in stored["accepted"].items()}
        return KnownHardware(str(stored["root"]), info, accepted)
    except FileNotFoundError:
        return KnownHardware()
    except OSError as error:
        raise FailedPreconditionError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, DecodeError) as error:
        raise DamagedError(f"{path} is damaged") from error


def save(state_dir: Path, known: KnownHardware) -> None:
    info = base64.b64encode(known.info.SerializeToString()).decode()
    stored = {"format": FORMAT, "root": known.root, "info": info, "accepted": known.accepted}
    write_durably(state_dir / FILE_NAME, json.dumps(stored).encode())
