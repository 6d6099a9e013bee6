"""Sends HTTP requests to the engine, with one connection for each request."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import h11

from gpufleet_docker.errors import EngineDownError, EngineHungError

_READ_BYTES = 2**16


class Response:
    """An HTTP response from the engine, whose body is read whole or in chunks."""

    def __init__(self, url: str, reader: asyncio.StreamReader, protocol: h11.Connection) -> None:
        self._url, self._reader, self._protocol = url, reader, protocol
        self.status = 0
        self.headers: dict[bytes, bytes] = {}

    async def read_head(self) -> None:
        while not isinstance(event := await self._next_event(), h11.Response):
            pass
        self.status, self.headers = event.status_code, dict(event.headers)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields together all of the body that has arrived, as the engine sends a chunk for each line."""
        event = await self._next_event()
        while isinstance(event, h11.Data):
            arrived = bytearray()
            with failures_explained(self._url):
                while isinstance(event, h11.Data):
                    arrived += event.data
                    event = self._protocol.next_event()
            yield bytes(arrived)
            if event is h11.NEED_DATA:
                event = await self._next_event()

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])

    async def _next_event(self) -> object:
        with failures_explained(self._url):
            while (event := self._protocol.next_event()) is h11.NEED_DATA:
                self._protocol.receive_data(await self._reader.read(_READ_BYTES))
        return event


@asynccontextmanager
async def request(
    url: str, method: str, target: str, body: bytes, headers: Mapping[str, str], seconds: float | None
) -> AsyncIterator[Response]:
    """`seconds` limits the wait for the answer's head. Its body may take any time."""
    protocol = h11.Connection(h11.CLIENT)
    fields = {"Host": "docker", "Connection": "close", "Content-Length": str(len(body)), **headers}
    head = h11.Request(method=method, target=target, headers=list(fields.items()))
    writer = None
    try:
        with failures_explained(url):
            async with asyncio.timeout(seconds):
                reader, writer = await _connect(url)
                writer.write(protocol.send(head) + protocol.send(h11.Data(body)))
                response = Response(url, reader, protocol)
                await response.read_head()
        yield response
    finally:
        if writer:
            writer.close()


async def _connect(url: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    if url.startswith("unix://"):
        reader, writer = await asyncio.open_unix_connection(url.removeprefix("unix://"))
        # asyncio takes a full backlog, which a long hang leads to, for a connection.
        if writer.get_extra_info("peername") is None:
            writer.close()
            raise TimeoutError
        return reader, writer
    try:
        parts = urlsplit(url)
        host, port = parts.hostname if parts.scheme == "tcp" else None, parts.port or 2375
    except ValueError:
        host = None
    if not host:
        raise EngineDownError("Docker's address must be unix:///PATH or tcp://HOST:PORT. See --docker-host.")
    return await asyncio.open_connection(host, port)


@contextmanager
def failures_explained(url: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise EngineDownError(
            f"The shim's user may not use Docker at {url}. Add it to the group `docker`, then restart."
        ) from None
    except TimeoutError:
        raise EngineHungError(url) from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise EngineDownError(
            f"Cannot reach Docker at {url}: {reason}. Start it with `sudo systemctl start docker`."
        ) from None
    except (h11.RemoteProtocolError, ValueError):
        raise EngineDownError(f"Docker at {url} broke off, or sent what cannot be read.") from None
