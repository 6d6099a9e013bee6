"""A Kubernetes API server that fails on demand."""

import asyncio
import contextlib
import json
from urllib.parse import parse_qsl, urlsplit

import pytest

from gpufleet_rpc.lifecycle import Signal
from tests.support.kubernetes import gpu_node, write_kubeconfig
from tests.support.waiting import eventually

SECRET = "s3cret"
GONE = {"kind": "Status", "code": 410}


class ScriptedServer:
    """Its nodes come one to a page. A watch sends nothing until `end_watches`."""

    def __init__(self):
        self.nodes, self.token, self.is_silent = [gpu_node("a")], f"{SECRET}-1", False
        self.requests, self.gone_once, self.watching = [], set(), 0
        self._ending, self._last_events = Signal(), []

    async def end_watches(self, *events):
        await eventually(lambda: self.watching >= 2)
        self._last_events = events
        self._ending.notify()

    def close(self):
        self._ending.notify()

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            url = urlsplit(head.split()[1])
            query, is_nodes = dict(parse_qsl(url.query)), url.path.endswith("nodes")
            self.requests += [query] if is_nodes else []
            if self.is_silent:
                await reader.read()
            elif f"Bearer {self.token}\r\n" not in head:
                self._send(writer, 401, {"message": head})
            elif is_nodes and (gone := self.gone_once & query.keys()):
                self.gone_once -= gone
                self._send(writer, 410, GONE)
            elif "watch" in query:
                self._send(writer, 200)
                self.watching += 1
                await self._ending.wait()
                self.watching -= 1
                for event in self._last_events if is_nodes else ():
                    writer.write(json.dumps(event, ensure_ascii=False).encode() + b"\n")
            else:
                items, start = self.nodes if is_nodes else [], int(query.get("continue", 0))
                metadata = {"resourceVersion": "1", "continue": str(start + 1) if items[start + 1 :] else ""}
                self._send(writer, 200, {"items": items[start : start + 1], "metadata": metadata})

    def _send(self, writer, code, body=None):
        writer.write(
            f"HTTP/1.1 {code} X\r\nConnection: close\r\n\r\n{json.dumps(body) if body else ''}".encode()
        )


@pytest.fixture
async def server(tmp_path):
    scripted = ScriptedServer()
    listener = await asyncio.start_server(scripted.serve, "127.0.0.1", 0)
    cluster = {"server": f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"}
    scripted.kubeconfig = lambda **user: write_kubeconfig(
        tmp_path / "kubeconfig", cluster, user or {"token": scripted.token}
    )
    with contextlib.closing(listener), contextlib.closing(scripted):
        yield scripted
