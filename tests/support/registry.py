"""An image registry on the loopback of a private engine's network."""

import contextlib
import ctypes
import fcntl
import gzip
import hashlib
import http.server
import json
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.docker import _busybox_archive

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class Registry:
    def __init__(self, port):
        self.host, self.served = f"localhost:{port}", {}

    def push(self, name, *variables):
        """Makes busybox with these variables the image's `latest`, and returns its whole name."""
        layer = _busybox_archive()
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Env": variables},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": self._blob(name, "container.image.v1+json", json.dumps(config).encode()),
            "layers": [self._blob(name, "image.rootfs.diff.tar.gzip", gzip.compress(layer, 1, mtime=0))],
        }
        data = json.dumps(manifest).encode()
        self.served |= {f"/v2/{name}/manifests/{reference}": data for reference in ("latest", _digest(data))}
        return f"{self.host}/{name}"

    def _blob(self, name, kind, data):
        self.served[f"/v2/{name}/blobs/{_digest(data)}"] = data
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": _digest(data)}


@contextlib.contextmanager
def registry_for(engine):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = b"{}" if self.path == "/v2/" else registry.served.get(self.path)
            self.send_response(404 if data is None else 200)
            self.send_header("Content-Type", _MANIFEST)
            self.send_header("Content-Length", str(len(data or b"")))
            self.end_headers()
            self.wfile.write(data or b"" if self.command == "GET" else b"")

        do_HEAD = do_GET

        def handle(self):
            # The engine tries TLS first.
            if self.connection.recv(1, socket.MSG_PEEK).isalpha():
                super().handle()

        def log_message(self, *_):
            pass

    def listen():
        with Path(f"/proc/{engine._daemon().pid}/ns/net").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _IFF_UP))
        return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)

    # Only this thread enters the engine's network.
    with ThreadPoolExecutor(1) as thread:
        server = thread.submit(listen).result()
    registry = Registry(server.server_port)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    with server:
        try:
            yield registry
        finally:
            server.shutdown()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
