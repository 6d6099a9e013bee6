"""The child that touches a piece of work's files and namespaces, with no more rights than the work has.

It takes a request as JSON. Its standard input is a socket, which carries the archive, and its
last line on standard error is its answer as JSON. All that it needs is imported before it enters anything.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import sys
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from gpufleet_files.copying import packing, paths, reading, unpacking
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError, quoted
from gpufleet_shim.runtimes.process import program

CLONE_NEWNET, _CLONE_NEWNS, _CLONE_NEWUSER = 0x40000000, 0x20000, 0x10000000
_PR_SET_KEEPCAPS, _CAPABILITY_VERSION = 8, 0x20080522
_DAC_OVERRIDE_AND_FOWNER = 1 << 1 | 1 << 3

_libc = ctypes.CDLL(None, use_errno=True)
_Json = dict[str, Any]


def main(arguments: str) -> None:
    request, answer = json.loads(arguments), _Json()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # An import would otherwise run a container's file.
    sys.meta_path.clear()
    try:
        with socket.socket(fileno=0) as shim:
            if place := request.pop("place"):
                (_enter_container if "root" in place else _enter_job)(**place)
            answer = _ACTIONS[request.pop("action")](shim, **request) or {}
    except GpufleetError as error:
        answer = {"code": error.code, "error": str(error)}
    except (program.RefusalError, OSError) as error:
        answer = {"code": FailedPreconditionError.code, "error": str(error)}
    print(json.dumps(answer), file=sys.stderr)


def enter_namespace(process: int, name: str, kind: int) -> None:
    """`process` is an open folder of /proc."""
    namespace = os.open(f"ns/{name}", os.O_RDONLY, dir_fd=process)
    try:
        _call(_libc.setns(namespace, kind))
    finally:
        os.close(namespace)


def has_other_namespace(process: int, name: str) -> bool:
    """Raises `PermissionError` if this process may not look into that one."""
    return os.stat(f"ns/{name}", dir_fd=process).st_ino != os.stat(f"/proc/self/ns/{name}").st_ino


def _enter_job(account: str | None, directory: str) -> None:
    program.enter(program.Request({"account": account, "umask": 0o022, "directory": directory}))


def _enter_container(
    root: int, process: int | None, directory: str, uid: int, gid: int, groups: list[int], is_confined: bool
) -> None:
    """Unless it is confined it keeps one privilege, which is to pass files' modes as `docker cp` does."""
    if process is not None:
        if has_other_namespace(process, "user"):
            enter_namespace(process, "user", _CLONE_NEWUSER)
        # From outside, a rename would succeed in replacing a mount point.
        enter_namespace(process, "mnt", _CLONE_NEWNS)
        os.close(process)
    os.fchdir(root)
    os.chroot(".")
    os.close(root)
    # A rootless engine's namespace may forbid this.
    with contextlib.suppress(*[] if is_confined else [OSError]):
        os.setgroups(groups)
    _call(_libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0))
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    kept = 0 if is_confined else _DAC_OVERRIDE_AND_FOWNER
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    _call(_libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)))
    with paths.explained("enter", directory):
        os.chdir(directory)


def _pack(shim: socket.socket, path: str, follow_link: bool) -> None:
    _send(shim, packing.pack(path, follow_link=follow_link))


def _unpack(shim: socket.socket, path: str, name: str, skip_unsafe: bool) -> _Json:
    skipped = list[str]()
    unpacking.unpack(reading.entries(_received(shim), skipped if skip_unsafe else None), path, name)
    return {"skipped": skipped}


def _stage(shim: socket.socket, skip_unsafe: bool, links: int, **layout: Any) -> _Json:
    skipped = list[str]()
    with open(links, "wb") as file:
        entries = reading.entries(_received(shim), skipped if skip_unsafe else None)
        _send(shim, packing.chunked(_staged(entries, file, **layout)))
    return {"skipped": skipped}


def _staged(
    entries: Iterable[reading.Entry],
    links: BinaryIO,
    *,
    staging: str,
    path: str,
    name: str,
    own_name: str,
    onto_folder: bool | None,
    mounts: list[str],
    owner: list[int],
) -> Iterator[packing.Piece]:
    """Makes two archives for the engine, which cannot rename.

    The first puts each file in the folder `staging`. The second, in `links`, links them into their places.
    """
    # A file system without hard links must fail now, and not after a file was removed for its successor.
    yield _header(staging, tarfile.DIRTYPE) + _header(f"{staging}/a", tarfile.REGTYPE)
    yield _header(f"{staging}/b", tarfile.LNKTYPE, f"{staging}/a")
    top = ""
    for number, (parts, info, content, original) in enumerate(entries):
        if not parts:
            within = paths.name_within(path, name, is_folder=info.isdir(), onto_folder=onto_folder)
            top = within if onto_folder else own_name
        final = os.path.join(top, *parts)
        if final in mounts:
            raise FailedPreconditionError(
                f"{quoted(final)} is a mount point. If it is a folder, make it the destination."
            )
        (info.uid, info.gid), info.uname, info.gname = owner, "", ""
        if info.isreg():
            info.name, info.type = f"{staging}/{number}", tarfile.REGTYPE
            yield packing.header(info)
            yield from content
            yield packing.padding(info.size)
            info.type, info.linkname = tarfile.LNKTYPE, info.name
        elif info.islnk():
            info.linkname = os.path.join(top, *original)
        if final:
            info.name, info.size = final, 0
            links.write(packing.header(info))
    links.write(packing.END)
    yield packing.END


def _header(name: str, kind: bytes, link: str = "") -> bytes:
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode = kind, link, 0o700
    return packing.header(info)


def _socket(shim: socket.socket, process: int, family: int) -> None:
    """For a rootless engine's container. Only a process of one thread can enter a user namespace."""
    enter_namespace(process, "user", _CLONE_NEWUSER)
    enter_namespace(process, "net", CLONE_NEWNET)
    with socket.socket(family) as made:
        shim.sendmsg([b"s"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", made.fileno()))])


_ACTIONS: dict[str, Any] = {"pack": _pack, "unpack": _unpack, "stage": _stage, "socket": _socket}


def _received(shim: socket.socket) -> Iterator[bytes]:
    return iter(lambda: shim.recv(packing.CHUNK_BYTES), b"")


def _send(shim: socket.socket, chunks: Iterable[bytes]) -> None:
    for chunk in chunks:
        shim.sendall(chunk)


def _call(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
