"""A network between two services, on loopback, that can be made to fail."""

import asyncio
import contextlib

from gpufleet_rpc import lifecycle


class Relay:
    def __init__(self, name, target):
        self.name, self._target = name, target
        self._flowing = asyncio.Event()
        self._flowing.set()
        # The two ends of each connection that still carries data.
        self.links = set()
        self._tasks = set()

    @contextlib.asynccontextmanager
    async def running(self):
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            await lifecycle.cancel(*self._tasks)

    @contextlib.contextmanager
    def partitioned(self):
        """Nothing passes, not even a hang-up. What was sent arrives late, as after TCP's retransmission."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def leave_half_open(self, *, close_caller):
        """One end of each open connection is closed, and the other never hears of it. New ones work."""
        links, self.links = self.links, set()
        for caller, server in links:
            (caller if close_caller else server).transport.abort()

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._connect(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self, from_caller, caller):
        with contextlib.closing(caller), contextlib.suppress(OSError):
            await self._flowing.wait()
            from_server, server = await asyncio.open_connection(*self._target.split(":"))
            with contextlib.closing(server):
                self.links.add(link := (caller, server))
                await asyncio.gather(
                    self._pass(from_caller, server, link), self._pass(from_server, caller, link)
                )
                self.links.discard(link)

    async def _pass(self, reader, writer, link):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await self._flowing.wait()
                if link in self.links and not writer.is_closing():
                    writer.write(data)
        await self._flowing.wait()
        if link in self.links:
            writer.close()
