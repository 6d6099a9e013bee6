"""Keeps the shim ids that mark work as this shim's: its own, and those that it has adopted."""

import asyncio
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from gpufleet_rpc.errors import InvalidArgumentError, quoted
from gpufleet_shim.state import files

MAX_ADOPTED_AT_ONCE = 64
_FORMAT = 1
_ID = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class _Adopted:
    shim_ids: list[str]


class ShimIds:
    """Tells whether an id is this shim's, and remembers adopted ones across restarts."""

    def __init__(self, current: str, state_dir: Path) -> None:
        # What new work is marked with.
        self.current = current
        self._file = files.json_file(state_dir / "adopted.json", _Adopted, _FORMAT)
        self._saving = asyncio.Lock()
        stored = self._file.load_or_set_aside()
        self._adopted = frozenset(stored.shim_ids if stored else ())

    def __contains__(self, shim_id: object) -> bool:
        return shim_id == self.current or shim_id in self._adopted

    def can_adopt(self, shim_id: str) -> bool:
        return shim_id not in self and bool(_ID.fullmatch(shim_id))

    async def adopt(self, shim_ids: Collection[str]) -> None:
        async with self._saving:
            adopted = self._adopted.union(filter(self.can_adopt, shim_ids))
            if adopted != self._adopted:
                await self._file.save(_Adopted(sorted(adopted)))
                self._adopted = adopted


def check(shim_ids: Collection[str]) -> None:
    if len(shim_ids) > MAX_ADOPTED_AT_ONCE:
        raise InvalidArgumentError(f"A request adopts at most {MAX_ADOPTED_AT_ONCE} shim ids.")
    for shim_id in shim_ids:
        if not _ID.fullmatch(shim_id):
            raise InvalidArgumentError(f"{quoted(shim_id)} is no shim id. One has 32 hexadecimal digits.")
