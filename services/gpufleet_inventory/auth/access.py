"""Authenticates and authorizes the calls to the inventory."""

import asyncio
import contextlib
import re
from pathlib import Path

from gpufleet.inventory.v1 import token_service_pb2 as api
from gpufleet.inventory.v1.token_service_pb2 import Token
from gpufleet_inventory.auth import intents
from gpufleet_inventory.store import replica
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change
from gpufleet_rpc import defaults, errors, state_files, tokens
from gpufleet_rpc.handlers import Call

# The token in the state folder's file.
ADMIN = "admin"
# The token that the inventory was started with.
JOIN = "join"
_JOIN_METHOD = "AutoJoinInstance"
_SHORTEST_JOIN_TOKEN = 32


class Access:
    """Checks each call's token, and keeps track of the valid tokens."""

    def __init__(self, state_dir: Path, store: StateStore, *, has_tls: bool, join_token: str | None) -> None:
        self.given = [] if join_token is None else [_join_token(join_token)]
        self._file = state_dir / defaults.ADMIN_TOKEN
        self._has_tls = has_tls
        self._stored = store.records(Token)
        self._admin = self._read_admin_token()
        self._index()
        store.on_change.append(self._take_in)

    def guard(self, call: Call) -> None:
        offered = call.metadata.get("authorization")
        if offered is None:
            if call.method == _JOIN_METHOD:
                raise errors.UnauthenticatedError("This needs a join token. Set GPUFLEET_TOKEN.")
            if call.is_write or (self._has_tls and call.is_over_tls):
                raise _missing("the admin token" if call.is_write else "a token, such as the admin token")
            return
        scheme, _, secret = str(offered).partition(" ")
        token = self.by_hash.get(tokens.sha256(secret)) if scheme.lower() == "bearer" else None
        if token is None:
            raise errors.UnauthenticatedError("The token is not valid for this inventory, or was revoked.")
        _check_role(token, call)
        intents.caller.set(token.name)
        call.token_name = token.name

    def by_name(self) -> dict[str, Token]:
        return {token.name: token for token in self.by_hash.values()}

    async def keep_reading_admin_token(self) -> None:
        """A replica that replaces the file may fail to tell so, and a shared folder may show it late."""
        while True:
            await asyncio.sleep(replica.HEARTBEAT_SECONDS)
            with contextlib.suppress(OSError, ValueError, errors.GpufleetError):
                secret = await asyncio.to_thread(self._file.read_text)
                if tokens.sha256(secret) != self._admin.secret_sha256:
                    self._admin = self._read_admin_token()
                    self._index()

    async def _take_in(self, change: Change) -> None:
        names = {record.name for record in change.records if isinstance(record, Token)}
        try:
            # It has no record, but its deletion tells every replica that the file is new.
            if ADMIN in names:
                self._admin = self._read_admin_token()
        finally:
            if names:
                self._index()

    def _index(self) -> None:
        known = (*self.given, *self._stored.values(), self._admin)
        self.by_hash = {token.secret_sha256: token for token in known}

    def _read_admin_token(self) -> Token:
        secret = tokens.read_or_make(self._file)
        token = Token(name=ADMIN, role=api.ROLE_ADMIN, secret_sha256=tokens.sha256(secret))
        token.create_time.FromNanoseconds(self._file.stat().st_mtime_ns)
        return token

    async def replace_admin_token(self) -> None:
        try:
            await asyncio.to_thread(state_files.write_durably, self._file, tokens.new_file())
        except OSError as error:
            raise errors.FailedPreconditionError(f"Cannot write {self._file}: {error.strerror}.") from None
        self._admin = self._read_admin_token()
        self._index()


def _check_role(token: Token, call: Call) -> None:
    is_joining = call.method == _JOIN_METHOD
    if token.role == api.ROLE_JOIN:
        if not is_joining:
            raise errors.PermissionDeniedError(f"The token {token.name} may only join a host.")
    elif call.is_write and token.role != api.ROLE_ADMIN:
        needed = "a join token" if is_joining else "an admin token"
        raise errors.PermissionDeniedError(f"The token {token.name} may only read. This needs {needed}.")


def _join_token(secret: str) -> Token:
    if not re.fullmatch(rf"[!-~]{{{_SHORTEST_JOIN_TOKEN},}}", secret.strip()):
        raise errors.InvalidArgumentError(
            f"A join token is at least {_SHORTEST_JOIN_TOKEN} random ASCII characters, with no spaces. "
            "Make one with `openssl rand -hex 24`."
        )
    token = Token(name=JOIN, role=api.ROLE_JOIN, secret_sha256=tokens.sha256(secret))
    token.create_time.GetCurrentTime()
    return token


def _missing(what: str) -> errors.UnauthenticatedError:
    return errors.UnauthenticatedError(
        f"This needs {what}, from the file admin.token in the inventory's state folder. "
        "Set GPUFLEET_TOKEN, or send the header `Authorization: Bearer TOKEN`."
    )
