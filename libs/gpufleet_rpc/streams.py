"""Merges several streams into one."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import TypeVar

from gpufleet_rpc import lifecycle

# A slow reader holds up the sources, and fills no memory.
_MOST_WAITING = 16

_Item = TypeVar("_Item")


async def merged(sources: Sequence[AsyncGenerator[_Item, None]]) -> AsyncGenerator[_Item, None]:
    """Their items as they come. An error of one ends them all."""
    # Each source's last entry is how it ended.
    queue = asyncio.Queue[tuple[_Item] | Exception | None](_MOST_WAITING)

    async def read(source: AsyncGenerator[_Item, None]) -> None:
        try:
            async with contextlib.aclosing(source):
                async for item in source:
                    await queue.put((item,))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    readers = [lifecycle.spawn(read(source)) for source in sources]
    try:
        for _ in readers:
            while isinstance(entry := await queue.get(), tuple):
                yield entry[0]
            if entry:
                raise entry
    finally:
        await lifecycle.cancel(*readers)
