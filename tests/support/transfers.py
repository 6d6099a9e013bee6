"""Folders to copy, archives made by hand, and a server whose ports are forwarded."""

import asyncio
import contextlib
import io
import os
import shlex
import socket
import stat
import sys
import tarfile

from gpufleet_rpc import lifecycle
from tests.support.waiting import eventually

TIME = 1_600_000_000
# It answers a request for a page. Anything else it sends back, with a last word after the caller's end.
_SERVER = """
import os, socket, socketserver, sys, threading, time
class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        data = self.request.recv(65536)
        if data.startswith(b"GET "):
            return self.request.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\npage " + data.split()[1])
        try:
            while data:
                self.request.sendall(data)
                data = self.request.recv(65536)
            self.request.sendall(b" bye")
        except ConnectionError:
            open("reset", "w").close()
class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    daemon_threads, request_queue_size, allow_reuse_address = True, 512, True
threading.Thread(target=Server((sys.argv[1], int(sys.argv[2])), Handler).serve_forever, daemon=True).start()
print("listening", flush=True)
folder = os.getcwd()
while os.path.isdir(folder) and not os.path.exists("end"):
    time.sleep(0.02)
"""


def server(port, host="127.0.0.1"):
    """A shell command that serves until its folder has a file `end`, or is gone."""
    return shlex.join([sys.executable, "-I", "-S", "-c", _SERVER, host, str(port)])


async def exchange(port, data, host="127.0.0.1"):
    """Sends the data and a half-close, and returns all that comes back."""
    reader, writer = await asyncio.open_connection(host, port)
    with contextlib.closing(writer):
        writer.write(data)
        writer.write_eof()
        return await reader.read()


async def page(port, path="/"):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return (await reader.read()).decode().partition("\r\n\r\n")[2]


@contextlib.asynccontextmanager
async def forwarded(client, target, port, **options):
    """Yields the local port, and the list that the warnings go to."""
    warnings = []
    with client, client.forward(target, [(0, port)], on_warning=warnings.append, **options) as forwarding:
        yield forwarding.ports[0][0], warnings


async def refusal(client, target, port):
    """Why a connection is reset."""
    async with forwarded(client, target, port) as (local, warnings):
        try:
            answer = await page(local)
        except ConnectionError:
            return warnings[0]
    raise AssertionError(f"It was reached, and answered {answer!r}.")


async def started_forward(shell, *arguments):
    """The command's process, and its first local port."""
    process = shell.start("forward", *arguments)
    await asyncio.to_thread(process.wait_for, "http://localhost:")
    return process, int(process.stdout.partition("http://localhost:")[2].split()[0])


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def make_folder(folder):
    """One with all that a copy must keep."""
    (folder / "sub/empty").mkdir(parents=True)
    (folder / "sub/weights").write_bytes(os.urandom(1_500_000))
    (folder / "run.sh").write_text("#!/bin/sh\n")
    (folder / "run.sh").chmod(0o751)
    (folder / os.fsdecode(b"caf\xe9 " + b"long" * 40)).write_text("")
    (folder / "sub/latest").symlink_to("../run.sh")
    os.link(folder / "sub/weights", folder / "same")
    (folder / "sub").chmod(0o550)
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (TIME, TIME), follow_symlinks=False)
    return folder


def described(folder):
    """Each entry's mode, time, number of names, and content or target."""

    def of(path):
        status = path.lstat()
        if path.is_symlink():
            return path.readlink()
        content = (status.st_nlink, path.read_bytes()) if path.is_file() else None
        return stat.filemode(status.st_mode), int(status.st_mtime), content

    return {str(path.relative_to(folder)): of(path) for path in (folder, *folder.rglob("*"))}


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def member(name, kind=tarfile.REGTYPE, link="", mode=0o644, content=b""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode, info.size = kind, link, mode, len(content)
    return info, content


def archive_of(*members):
    """They follow the folder `top`."""
    written = io.BytesIO()
    with tarfile.open(fileobj=written, mode="w") as archive:
        for info, content in (member("top", tarfile.DIRTYPE, mode=0o755), *members):
            archive.addfile(info, io.BytesIO(content))
    return written.getvalue()


async def cut_upload(client, source, target, path, has_begun):
    """Hangs up in the middle of a copy, once `has_begun()`."""
    loop = asyncio.get_running_loop()

    def hang_up(moved):
        if moved > 2**21:
            asyncio.run_coroutine_threadsafe(eventually(has_begun), loop).result()
            raise InterruptedError

    with client, contextlib.suppress(InterruptedError):
        await lifecycle.in_daemon_thread(lambda: client.copy_to(source, target, path, on_progress=hang_up))
        raise AssertionError("The copy was not cut.")
