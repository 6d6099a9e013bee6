"""The child that checks and pins host paths, as the engine sees them. It imports only the standard library.

It takes an action, the engine's socket and the action's arguments as JSON, and prints its answer as JSON.
What is opened stays open until it exits.
"""

import contextlib
import ctypes
import grp
import itertools
import json
import os
import pwd
import shlex
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MNT_DETACH = 2
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_UNFOLLOWED = os.O_PATH | os.O_NOFOLLOW
_MAX_STEPS = 1000
_MOST_TOLD = 4

_libc = ctypes.CDLL(None, use_errno=True)
_Json = dict[str, Any]


class RefusalError(Exception):
    """The text is for the user."""


class _NotGrantedError(RefusalError):
    """A grant would allow the path."""


class _Folder(NamedTuple):
    """A folder that an admin has granted."""

    real_path: str
    # The folder itself, or the deepest one above it that root could open, and its real path.
    anchor: int
    anchor_path: str


def main(action: str, socket_path: str, arguments: str) -> None:
    os.umask(0o022)
    try:
        engine = _enter_namespace_of(socket_path)
        answer = {"result": _ACTIONS[action](engine, **json.loads(arguments))}
    except RefusalError as refusal:
        answer = {"refusal": str(refusal)}
    print(json.dumps(answer))


def _check(engine: str, user: str, account: str, folders: list[_Json], paths: list[_Json]) -> _Json:
    entry = _account(account, engine)
    for path in paths:
        try:
            _open(path, folders, entry, may_create=False)
        except _NotGrantedError as refusal:
            command = f"gpufleet user set {user} --append --mount {shlex.quote(path['source'])}"
            raise RefusalError(f"{refusal} An admin can allow it: `{command}`.") from None
    ids = dict.fromkeys([entry.pw_gid, *os.getgrouplist(account, entry.pw_gid)])
    return {"name": account, "uid": entry.pw_uid, "groups": {_group_name(gid): gid for gid in ids}}


def _pin(engine: str, account: str, folders: list[_Json], paths: list[_Json]) -> None:
    entry = _account(account, engine)
    for path, opened in [(path, _open(path, folders, entry, may_create=True)) for path in paths]:
        assert opened is not None
        try:
            _bind(opened, path["pin"], read_only=path["read_only"])
        except OSError as error:
            raise RefusalError(f"The shim cannot mount {path['source']!r}: {error.strerror}.") from None


def _unpin(_engine: str, pins: list[str]) -> None:
    for pin in pins:
        _unbind(pin)


def _owners(_engine: str, folders: list[str], but: int) -> dict[str, list[int]]:
    return {folder: _owner(folder) for folder in folders if os.lstat(folder).st_uid != but}


def _owner(folder: str) -> list[int]:
    """Root can use anyone's files, so the first other owner counts."""
    found = os.lstat(folder)
    for name, parent in _entries(folder):
        if found.st_uid:
            break
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=parent)
            found = status if status.st_uid else found
    return [found.st_uid, found.st_gid]


def _give(_engine: str, owners: dict[str, list[int]]) -> None:
    for folder, (uid, gid) in owners.items():
        # The top comes last, as its owner tells whether this is done.
        for name, parent in itertools.chain(_entries(folder), [(folder, None)]):
            with contextlib.suppress(FileNotFoundError):
                os.chown(name, uid, gid, dir_fd=parent, follow_symlinks=False)


def _entries(folder: str) -> Iterator[tuple[str, int]]:
    """Each name with its open folder. A container may be changing the volume, so no path is followed."""
    with contextlib.suppress(FileNotFoundError):
        for _, folders, files, parent in os.fwalk(folder):
            yield from ((name, parent) for name in (*folders, *files))


_ACTIONS: dict[str, Any] = {"check": _check, "pin": _pin, "unpin": _unpin, "owners": _owners, "give": _give}


def settled_thread(pid: int) -> int:
    """A thread of the engine that is sure to be in the engine's own namespaces.

    Podman copies files on any thread, even its first, and leaves that in the container. Go runs none of a
    program's code on the second.
    """
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as name:
        if name.read() == b"podman\n":
            return int(os.listdir(f"/proc/{pid}/task")[:2][-1])
    return pid


def _enter_namespace_of(socket_path: str) -> str:
    """Returns a path to the socket. /proc may be another there, so /proc/self becomes the working folder."""
    try:
        with socket.socket(socket.AF_UNIX) as engine:
            engine.connect(socket_path)
            pid, uid, _ = struct.unpack("iII", engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != 0:
            raise RefusalError("Docker does not run as root here, so a container cannot run as your account.")
        own, opened_socket = os.open("/proc/self", os.O_PATH), os.open(socket_path, os.O_PATH)
        _call(_libc.setns(os.open(f"/proc/{settled_thread(pid)}/ns/mnt", os.O_RDONLY), _CLONE_NEWNS))
        os.fchdir(own)
    except OSError as error:
        raise RefusalError(
            f"The shim cannot see the host's folders as Docker does: {error.strerror}. "
            "In a container it needs `pid: host` and `privileged`."
        ) from None
    return f"fd/{opened_socket}"


def _account(name: str, engine: str) -> pwd.struct_passwd:
    advice = "An admin can name another with `gpufleet user set USER --account NAME`."
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise RefusalError(
            f"This host has no account {name}, which a container with host paths would run as. {advice}"
        ) from None
    if entry.pw_uid == 0:
        raise RefusalError(f"The account {name} has uid 0, and no user's container runs as root. {advice}")
    with _acting_as(entry), socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(PermissionError):
        connection.connect(engine)
        raise RefusalError(
            f"The account {name} can open Docker's socket, which makes it root on this host. "
            f"Take it out of the group `docker`. {advice}"
        )
    return entry


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


@contextlib.contextmanager
def _acting_as(entry: pwd.struct_passwd) -> Iterator[None]:
    os.setgroups(os.getgrouplist(entry.pw_name, entry.pw_gid))
    os.setegid(entry.pw_gid)
    os.seteuid(entry.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def _open(path: _Json, folders: list[_Json], entry: pwd.struct_passwd, *, may_create: bool) -> int | None:
    """None for a folder that is yet to be made. The walk follows no link, so no race leads it elsewhere."""
    source = path["source"]
    # This has an automounter do its work, which opening a bare path does not.
    os.path.exists(f"{source}/.")
    real_path = os.path.realpath(source)
    folder, is_writable = _folder_above(real_path, path, folders)
    opened = folder.anchor
    with _acting_as(entry):
        try:
            for name in real_path.removeprefix(folder.anchor_path).split("/"):
                if name and path["creates"] and is_writable and not _exists(name, opened):
                    if not may_create:
                        return None
                    os.mkdir(name, dir_fd=opened)
                opened = os.open(name, _UNFOLLOWED, dir_fd=opened) if name else opened
                if stat.S_ISLNK(os.fstat(opened).st_mode):
                    raise RefusalError(
                        f"{source!r} holds a link that cannot be followed. Give the real path."
                    )
        except OSError as error:
            raise RefusalError(
                f"The account {entry.pw_name} cannot open or make {source!r}: {error.strerror}."
            ) from None
    return opened


def _exists(name: str, folder: int) -> bool:
    try:
        os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return False
    return True


def _folder_above(real_path: str, path: _Json, folders: list[_Json]) -> tuple[_Folder, bool]:
    """The granted folder that a path is beneath, and whether it is granted for writing."""
    source, readable = path["source"], None
    # The likeliest first, as another may be on a file server that does not answer.
    for granted in sorted(folders, key=lambda granted: not _is_beneath(source, granted["path"])):
        if _is_beneath(real_path, (folder := _open_granted(granted["path"])).real_path):
            if not granted["read_only"] or (path["read_only"] and os.path.exists(real_path)):
                return folder, not granted["read_only"]
            readable = folder
    if readable and path["read_only"]:
        return readable, False
    if readable:
        raise RefusalError(f"You may only read {source!r}. Mount it with `:ro`.")
    shown = [granted["path"] for granted in folders if not granted.get("is_shims")]
    named = ", ".join([*shown[:_MOST_TOLD], *["..."] * bool(shown[_MOST_TOLD:])]) or "none"
    if any(_is_beneath(os.path.normpath(source), granted["path"]) for granted in folders):
        raise RefusalError(
            f"{source!r} has a link that leads out of the folders that you may mount ({named}). "
            "An admin can grant the folder that it leads to, with `gpufleet user set --append --mount`."
        )
    raise _NotGrantedError(f"{source!r} is not beneath the folders that you may mount ({named}).")


def _is_beneath(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _open_granted(path: str) -> _Folder:
    """Follows only root's links, as the user may be able to put one of theirs in the folder's place."""
    root = os.open("/", os.O_PATH)
    anchor, anchor_path, names = root, "/", list(filter(None, path.split("/")))
    with contextlib.suppress(OSError):
        for _ in range(_MAX_STEPS):
            if not names:
                break
            step = os.open(names[0], _UNFOLLOWED, dir_fd=anchor)
            if not stat.S_ISLNK((status := os.fstat(step)).st_mode):
                anchor, anchor_path = step, os.path.normpath(os.path.join(anchor_path, names.pop(0)))
            elif status.st_uid == 0:
                target = os.readlink("", dir_fd=step)
                anchor, anchor_path = (root, "/") if target.startswith("/") else (anchor, anchor_path)
                names[:1] = filter(None, target.split("/"))
            else:
                break
    return _Folder(os.path.join(anchor_path, *names), anchor, anchor_path)


def _bind(opened: int, pin: str, *, read_only: bool, flags: int = _MS_REC) -> None:
    _unbind(pin)
    os.makedirs(os.path.dirname(pin), 0o700, exist_ok=True)
    if stat.S_ISDIR(os.fstat(opened).st_mode):
        os.mkdir(pin)
    else:
        os.mknod(pin)
    _call(_libc.mount(f"fd/{opened}".encode(), pin.encode(), None, ctypes.c_ulong(_MS_BIND | flags), None))
    _call(_make_private(pin))
    # Docker makes only the top mount read-only. Before Linux 5.12, those beneath it are left out instead.
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    setting = (_AT_FDCWD, pin.encode(), _AT_RECURSIVE, attributes, ctypes.c_size_t(len(attributes)))
    if read_only and flags and _libc.syscall(_SYS_MOUNT_SETATTR, *setting):
        _bind(opened, pin, read_only=read_only, flags=0)


def _unbind(pin: str) -> None:
    # Unless it is private, unmounting it would unmount what is mounted beneath the user's own folder too.
    if not _make_private(pin):
        _call(_libc.umount2(pin.encode(), _MNT_DETACH))
    with contextlib.suppress(FileNotFoundError):
        (os.rmdir if os.path.isdir(pin) else os.unlink)(pin)


def _make_private(pin: str) -> int:
    return int(_libc.mount(None, pin.encode(), None, ctypes.c_ulong(_MS_PRIVATE | _MS_REC), None))


def _call(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    main(*sys.argv[1:])
