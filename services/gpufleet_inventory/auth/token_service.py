"""Implements TokenService, which creates, lists and revokes access tokens."""

import copy
import re

from google.protobuf.duration_pb2 import Duration

from gpufleet.common.v1.user_pb2 import User
from gpufleet.inventory.v1 import token_service_pb2 as api
from gpufleet.inventory.v1.token_service_pb2 import Token
from gpufleet_inventory.auth import users
from gpufleet_inventory.auth.access import ADMIN, Access
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.store.receipts import Receipt
from gpufleet_inventory.store.state_store import StateStore
from gpufleet_inventory.store.transactions import Change
from gpufleet_offers import lifetimes
from gpufleet_rpc import errors, logs, names, paging, tokens
from gpufleet_rpc.handlers import Reply

log = logs.logger("inventory")


class Tokens:
    """The gRPC servicer of TokenService."""

    def __init__(self, store: StateStore, access: Access) -> None:
        self._store = store
        self._access = access
        self._users = store.records(User)

    async def ListTokens(self, request: api.ListTokensRequest, _principal: Principal) -> Reply:
        listed, next_page_token = paging.page(self._access.by_name(), request)
        return api.ListTokensResponse(tokens=map(public, listed), next_page_token=next_page_token)

    async def CreateToken(self, request: api.CreateTokenRequest, _principal: Principal) -> Reply:
        names.check(request.name or " ", "token")
        if request.role not in (api.ROLE_READ, api.ROLE_ADMIN, api.ROLE_JOIN, api.ROLE_USER):
            raise errors.InvalidArgumentError(
                "A token's role is ROLE_READ, ROLE_ADMIN, ROLE_JOIN or ROLE_USER."
            )
        if (request.role == api.ROLE_USER) != bool(request.user):
            raise errors.InvalidArgumentError("A token names a user if its role is ROLE_USER, and only then.")
        token = new_token(request.secret_sha256, request.lifetime if request.HasField("lifetime") else None)
        token.MergeFrom(Token(name=request.name, role=request.role, user=request.user))

        async def create() -> api.CreateTokenResponse:
            if token.user:
                users.find(token.user, self._users)
            if token.name in self._access.by_name() or token.secret_sha256 in self._access.by_hash:
                raise errors.AlreadyExistsError(
                    f"A token named {token.name}, or with that secret, already exists."
                )
            reply = api.CreateTokenResponse(token=public(token))
            await self._store.commit(Change(saved_records=[token], receipts=[Receipt(request, reply)]))
            log.info("token created", name=token.name, role=api.Role.Name(token.role))
            return reply

        return await self._store.once(request, create)

    async def RevokeToken(self, request: api.RevokeTokenRequest, _principal: Principal) -> Reply:
        async def revoke() -> api.RevokeTokenResponse:
            token = self._access.by_name().get(request.name)
            if token is None:
                raise errors.NotFoundError(f"There is no token named {errors.quoted(request.name)}.")
            if token in self._access.given:
                raise errors.FailedPreconditionError(
                    "The inventory was started with this token. Change GPUFLEET_JOIN_TOKEN, and restart it."
                )
            reply = api.RevokeTokenResponse()
            if token.name == ADMIN:
                await self._access.replace_admin_token()
            await self._store.commit(Change(deleted_records=[token], receipts=[Receipt(request, reply)]))
            log.info("token revoked", name=token.name)
            return reply

        return await self._store.once(request, revoke)


def new_token(secret_sha256: str, lifetime: Duration | None) -> Token:
    """It has no name or role yet."""
    token = Token(secret_sha256=secret_sha256.lower())
    if not re.fullmatch(r"[0-9a-f]{64}", token.secret_sha256) or token.secret_sha256 == tokens.sha256(""):
        raise errors.InvalidArgumentError("secret_sha256 must be the SHA-256 of a secret, as 64 hex digits.")
    token.create_time.GetCurrentTime()
    if lifetime is not None:
        if not 0 < lifetime.ToNanoseconds() <= lifetimes.MAX_SECONDS * 10**9:
            raise errors.InvalidArgumentError("A token lasts for more than no time, and at most ten years.")
        token.expire_time.FromNanoseconds(token.create_time.ToNanoseconds() + lifetime.ToNanoseconds())
    return token


def public(token: Token) -> Token:
    shown = copy.deepcopy(token)
    shown.ClearField("secret_sha256")
    return shown
