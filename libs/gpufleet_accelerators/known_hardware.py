"""The file in which a shim remembers its host's hardware across restarts."""

import base64
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_rpc import state_files, state_json

FILE_NAME = "hardware.json"
FORMAT = 1


@dataclass
class KnownHardware:
    """The hardware that the shim last saw, against which it notices a missing accelerator."""

    root: str = ""
    info: InstanceInfo = field(default_factory=InstanceInfo)
    # The replies of the latest AcceptChanges calls, by request id.
    accepted: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class _File:
    root: str
    # In base64.
    info: str
    accepted: dict[str, list[str]]


def load(state_dir: Path) -> KnownHardware:
    stored = state_json.load(state_dir / FILE_NAME, _File, FORMAT) or _File("", "", {})
    try:
        info = InstanceInfo.FromString(base64.b64decode(stored.info, validate=True))
    except (ValueError, DecodeError):
        raise state_files.DamagedError(state_dir / FILE_NAME) from None
    return KnownHardware(stored.root, info, stored.accepted)


def save(state_dir: Path, known: KnownHardware) -> None:
    info = base64.b64encode(known.info.SerializeToString()).decode()
    state_json.save(state_dir / FILE_NAME, _File(known.root, info, known.accepted), FORMAT)
