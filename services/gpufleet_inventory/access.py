"""Who may do what in the inventory: the guard, and the TokenService behind it."""

import asyncio
import contextlib
import copy
import re
from pathlib import Path

from gpufleet.inventory.v1 import token_service_pb2 as api
from gpufleet.inventory.v1.token_service_pb2 import Token
from gpufleet_inventory import naming, paging, replica
from gpufleet_inventory.events import intents
from gpufleet_inventory.ledger import Ledger
from gpufleet_inventory.store import Change, Exchange
from gpufleet_rpc import defaults, errors, logs, state_files, tokens
from gpufleet_rpc.handlers import Call, Reply

# The token in the state folder's file.
ADMIN = "admin"
# The token that the inventory was started with.
JOIN = "join"
_JOIN_METHOD = "AutoJoinInstance"
_SHORTEST_JOIN_TOKEN = 32

log = logs.logger("inventory")


class Access:
    def __init__(self, state_dir: Path, ledger: Ledger, *, has_tls: bool, join_token: str | None) -> None:
        self._given = [] if join_token is None else [_join_token(join_token)]
        self._file = state_dir / defaults.ADMIN_TOKEN
        self._ledger = ledger
        self._has_tls = has_tls
        self._stored = ledger.records(Token)
        self._admin = self._read_admin_token()
        self._index()
        ledger.on_change.append(self._take_in)

    def guard(self, call: Call) -> None:
        offered = call.metadata.get("authorization")
        if offered is None:
            if call.method == _JOIN_METHOD:
                raise errors.UnauthenticatedError("This needs a join token. Set GPUFLEET_TOKEN.")
            if call.is_write or (self._has_tls and call.is_over_tls):
                raise _missing("the admin token" if call.is_write else "a token, such as the admin token")
            return
        scheme, _, secret = str(offered).partition(" ")
        token = self._by_hash.get(tokens.sha256(secret)) if scheme.lower() == "bearer" else None
        if token is None:
            raise errors.UnauthenticatedError("The token is not valid for this inventory, or was revoked.")
        _check_role(token, call)
        intents.caller.set(token.name)
        call.token_name = token.name

    async def ListTokens(self, request: api.ListTokensRequest) -> Reply:
        listed, next_page_token = paging.page(self._by_name(), request)
        return api.ListTokensResponse(tokens=map(_public, listed), next_page_token=next_page_token)

    async def CreateToken(self, request: api.CreateTokenRequest) -> Reply:
        token = Token(name=request.name, role=request.role, secret_sha256=request.secret_sha256.lower())
        token.create_time.GetCurrentTime()
        naming.check(token.name or " ", "token")
        if token.role not in (api.ROLE_READ, api.ROLE_ADMIN, api.ROLE_JOIN):
            raise errors.InvalidArgumentError("A token's role is ROLE_READ, ROLE_ADMIN or ROLE_JOIN.")
        if not re.fullmatch(r"[0-9a-f]{64}", token.secret_sha256) or token.secret_sha256 == tokens.sha256(""):
            raise errors.InvalidArgumentError(
                "secret_sha256 must be the SHA-256 of a secret, as 64 hex digits."
            )

        async def create() -> api.CreateTokenResponse:
            if token.name in self._by_name() or token.secret_sha256 in self._by_hash:
                raise errors.AlreadyExistsError(
                    f"A token named {token.name}, or with that secret, already exists."
                )
            reply = api.CreateTokenResponse(token=_public(token))
            await self._ledger.commit(Change(saved_records=[token], exchange=Exchange(request, reply)))
            log.info("token created", name=token.name, role=api.Role.Name(token.role))
            return reply

        return await self._ledger.once(request, create)

    async def RevokeToken(self, request: api.RevokeTokenRequest) -> Reply:
        async def revoke() -> api.RevokeTokenResponse:
            token = self._by_name().get(request.name)
            if token is None:
                raise errors.NotFoundError(f"There is no token named {errors.quoted(request.name)}.")
            if token in self._given:
                raise errors.FailedPreconditionError(
                    "The inventory was started with this token. Change GPUFLEET_JOIN_TOKEN, and restart it."
                )
            reply = api.RevokeTokenResponse()
            if token.name == ADMIN:
                await self._replace_admin_token()
            await self._ledger.commit(Change(deleted_records=[token], exchange=Exchange(request, reply)))
            log.info("token revoked", name=token.name)
            return reply

        return await self._ledger.once(request, revoke)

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
        names = {each.name for each in change.records if isinstance(each, Token)}
        try:
            # It has no record, but its deletion tells every replica that the file is new.
            if ADMIN in names:
                self._admin = self._read_admin_token()
        finally:
            if names:
                self._index()

    def _index(self) -> None:
        known = (*self._given, *self._stored.values(), self._admin)
        self._by_hash = {token.secret_sha256: token for token in known}

    def _by_name(self) -> dict[str, Token]:
        return {token.name: token for token in self._by_hash.values()}

    def _read_admin_token(self) -> Token:
        secret = tokens.read_or_make(self._file)
        token = Token(name=ADMIN, role=api.ROLE_ADMIN, secret_sha256=tokens.sha256(secret))
        token.create_time.FromNanoseconds(self._file.stat().st_mtime_ns)
        return token

    async def _replace_admin_token(self) -> None:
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


def _public(token: Token) -> Token:
    shown = copy.deepcopy(token)
    shown.ClearField("secret_sha256")
    return shown


def _missing(what: str) -> errors.UnauthenticatedError:
    return errors.UnauthenticatedError(
        f"This needs {what}, from the file admin.token in the inventory's state folder. "
        "Set GPUFLEET_TOKEN, or send the header `Authorization: Bearer TOKEN`."
    )
