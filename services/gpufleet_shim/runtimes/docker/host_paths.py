"""Checks the host paths that users mount, and pins them so that what was checked stays what is mounted.

Docker resolves a path at every start, and by then a user may have put a link in its place. So the checked
folder is bind-mounted where only root can reach it, and Docker is given that pin. A reboot clears the pins.
Docker then fails to start the container, and the shim checks and pins its paths again before it does.
"""

import asyncio
import contextlib
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufleet.common.v1.user_pb2 import User
from gpufleet_accelerators.children import Children
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc import lifecycle, logs
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, printable
from gpufleet_shim.runtimes.containers import Record, Settings
from gpufleet_shim.state.files import BestEffortState, word_file

MAX_PATHS = 100
PINS = "/run/gpufleet/pins"
# A folder may be on a file server that does not answer.
_CHILD_SECONDS = 20.0
# A volume may hold millions of files.
_VOLUME_SECONDS = 600.0
_CHILD = Path(__file__).with_name("host_paths_child.py")
_COPIES = re.compile(r"/.*/binds/[^/]+/(admin|user-[^/]+)/files")
_SENT = re.compile(_COPIES.pattern + r"/[^/]+-[0-9a-f]{12}")

log = logs.logger("shim")

# A uid and a gid, by the folder of a volume.
Owners = dict[str, list[int]]


class HostPathError(EngineRefusalError):
    """A user's account or path is refused. To a caller it is like the engine's refusal to start."""

    def __init__(self, reason: str) -> None:
        self.status, self.reason = 403, printable(reason)
        FailedPreconditionError.__init__(self, self.reason)


@dataclass(frozen=True)
class HostPath:
    """A path of the host that a container is to mount."""

    source: str
    target: str
    read_only: bool
    # A folder is made if nothing is there.
    creates: bool


@dataclass(frozen=True)
class Account:
    """A Unix account of the host."""

    name: str
    uid: int
    # The id of each of its groups by name, its main one first.
    groups: dict[str, int]

    @property
    def gid(self) -> int:
        return next(iter(self.groups.values()))


def describe(user: User, paths: Sequence[HostPath]) -> Settings:
    """What a container's record keeps, with a new pin for each path."""
    if len(paths) > MAX_PATHS:
        raise InvalidArgumentError(f"A user's project mounts at most {MAX_PATHS} paths of the host.")
    return {
        "folders": [
            {"path": mount.path, "read_only": mount.read_only}
            | ({"is_shims": True} if _COPIES.fullmatch(mount.path) else {})
            for mount in user.mounts
        ],
        "paths": [vars(path) | {"pin": f"{PINS}/{os.urandom(12).hex()}"} for path in paths],
    }


def is_sent(path: str) -> bool:
    """Whether it is where `SentBinds` keeps a copy."""
    return bool(_SENT.fullmatch(path))


def pins_of(described: Settings) -> list[str]:
    return [path["pin"] for path in described.get("paths", ())]


class HostPaths:
    """Has a child do the work, which enters the engine's mount namespace and acts as the user's account."""

    def __init__(self, engine_url: str, state_file: Path) -> None:
        self._engine_url = engine_url
        self._pins = BestEffortState(word_file(state_file), set(), "which paths are pinned")
        self._without_container: set[str] = set()
        # By a container's first pin.
        self._refusals: dict[str, str] = {}

    async def check(self, user: User, paths: Sequence[HostPath]) -> Account:
        """Returns the account that the user's containers are to run as. Nothing changes."""
        granted = {mount.path for mount in user.mounts}
        # The copy of a sent bind may be yet to be made. It is checked when it is pinned.
        paths = [
            one for one in paths if not (is_sent(one.source) and str(Path(one.source).parent) in granted)
        ]
        account = user.account or user.name
        return Account(**await self._ask("check", user=user.name, account=account, **describe(user, paths)))

    @contextlib.asynccontextmanager
    async def pinned(self, record: Record) -> AsyncIterator[None]:
        """For the block that creates a container. Its pins then last for as long as it does."""
        pins = set(pins_of(record.host_paths))
        self._without_container |= pins
        try:
            await self._pins.set(self._pins.value | pins)
            await self.pin(record)
            yield
        finally:
            self._without_container -= pins

    async def pin(self, record: Record) -> None:
        """Checks a container's paths as they are now, and pins them anew."""
        if pins := pins_of(record.host_paths):
            try:
                await self._ask("pin", account=record.account, **record.host_paths)
            except HostPathError as refusal:
                self._refusals[pins[0]] = str(refusal)
                raise
            self._refusals.pop(pins[0], None)

    def refusal_of(self, record: Record) -> str:
        """Why its paths could not be pinned the last time. Empty if they could."""
        return "".join(self._refusals.get(pin, "") for pin in pins_of(record.host_paths))

    async def other_owners(self, account: Account, volume_folders: Sequence[str]) -> Owners:
        """Whose the volumes are that are not the account's."""
        owners: Owners = await self._ask("owners", _VOLUME_SECONDS, folders=volume_folders, but=account.uid)
        return owners

    async def give(self, owners: Owners) -> None:
        """Gives volumes to these owners, with all that they hold."""
        if owners:
            await self._ask("give", _VOLUME_SECONDS, owners=owners)

    def settled_pins(self) -> set[str]:
        return self._pins.value - self._without_container

    async def unpin_unused(self, settled: set[str], records: Iterable[Record]) -> None:
        used = {pin for record in records for pin in pins_of(record.host_paths)}
        unused = sorted(settled - used)[:MAX_PATHS]
        try:
            if unused:
                await self._ask("unpin", pins=[pin for pin in unused if str(Path(pin).parent) == PINS])
        except HostPathError as error:
            log.warning("cannot remove the pins of host paths", reason=str(error))
            unused = []
        await self._pins.set(self._pins.value.difference(unused) | used)
        self._refusals = {pin: why for pin, why in self._refusals.items() if pin in self._pins.value}

    async def _ask(self, action: str, seconds: float = _CHILD_SECONDS, /, **request: Any) -> Any:
        if os.geteuid() != 0 or not self._engine_url.startswith("unix://"):
            raise HostPathError(
                "A user's container can mount paths only where the shim runs as root and reaches Docker by "
                "its socket. Use a named volume, or ask an admin."
            )
        socket = self._engine_url.removeprefix("unix://")
        command = [sys.executable, "-I", "-S", str(_CHILD), action, socket, json.dumps(request)]
        running = asyncio.to_thread(Children().run, action, command, os.environ, seconds)
        output = await lifecycle.uninterrupted(running)
        if output.status != 0:
            why = output.failure or f"failed: {output.text[-200:]}"
            raise HostPathError(f"The check of the host's paths {why}.")
        answer = json.loads(output.stdout)
        if "refusal" in answer:
            raise HostPathError(answer["refusal"])
        return answer["result"]
