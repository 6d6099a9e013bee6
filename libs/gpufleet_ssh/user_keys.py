"""Loads the user's SSH keys for logging in. They sign locally, and are never sent."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import asyncssh

from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_ssh.routes import Server

_USUAL_FILES = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")


@functools.cache
def read(source: Path | bytes) -> Sequence[asyncssh.SSHKeyPair]:
    """Empty for a key that only the agent can use: one with a passphrase, or a public one."""
    try:
        return asyncssh.load_keypairs([source], ignore_encrypted=True)
    except OSError as error:
        raise FailedPreconditionError(f"Cannot read the key {source!s}: {error.strerror}.") from None
    except (ValueError, asyncssh.KeyEncryptionError):
        if isinstance(source, Path) and _public_half(source):
            return []
        name = source if isinstance(source, Path) else "This"
        raise FailedPreconditionError(f"{name} is not an SSH key in OpenSSH's format or PEM.") from None


@contextlib.asynccontextmanager
async def offered(server: Server) -> AsyncIterator[list[asyncssh.SSHKeyPair]]:
    """The named keys come before the agent's others, as a server allows only a few tries."""
    login, files = server.login, _key_files(server)
    sources: list[Path | bytes] = [login.private_key.encode(), *files] if login.private_key else [*files]
    keys: list[asyncssh.SSHKeyPair] = []
    for source in sources:
        with contextlib.suppress(FailedPreconditionError):
            keys += read(source)
    if not (agent_path := _agent_path(server)):
        yield keys
        return
    async with asyncssh.SSHAgentClient(agent_path) as agent:
        with contextlib.suppress(ValueError, OSError):
            held, named = await agent.get_keys(), set(map(_public_half, files))
            keys += [key for key in held if key.key_public_data in named]
            if not server.options.get("IdentitiesOnly"):
                keys += [key for key in held if key.key_public_data not in named]
        yield keys


def refusal(server: Server) -> FailedPreconditionError:
    path = server.login.identity_file
    advice = "Check `user` and `identity_file`, or add the key to the agent with ssh-add."
    with contextlib.suppress(FailedPreconditionError):
        if path and not read(path):
            advice = f"{path} has a passphrase or is a public key. Add the key to the agent with ssh-add."
    return FailedPreconditionError(f"{server} refused the SSH key of {server.user}. {advice}")


def _key_files(server: Server) -> list[Path]:
    names = [*filter(None, [server.login.identity_file]), *server.options.get("IdentityFile", [])]
    return [Path(name).expanduser() for name in names or _USUAL_FILES]


def _agent_path(server: Server) -> str | None:
    chosen = server.options.get("IdentityAgent", "SSH_AUTH_SOCK")
    if chosen in ("SSH_AUTH_SOCK", "$SSH_AUTH_SOCK"):
        return os.environ.get("SSH_AUTH_SOCK")
    return str(Path(chosen).expanduser()) if chosen else None


def _public_half(path: Path) -> bytes | None:
    for candidate in (f"{path}.pub", path):
        with contextlib.suppress(OSError, ValueError):
            return asyncssh.read_public_key(candidate).public_data
    return None
