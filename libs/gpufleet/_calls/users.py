"""The client's calls about users and tokens."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

from gpufleet._calls.base import Calls, several
from gpufleet.common.v1.user_pb2 import User
from gpufleet.inventory.v1 import token_service_pb2 as tokens_api
from gpufleet.inventory.v1 import user_service_pb2 as api
from gpufleet_rpc import tokens


class UserCalls(Calls):
    """The part of `Client` that is about users and tokens."""

    def list_tokens(self) -> Iterator[tokens_api.Token]:
        for page in self._pages(tokens_api.ListTokensRequest(), tokens_api.ListTokensResponse):
            yield from page.tokens

    def create_token(
        self,
        name: str,
        *,
        role: tokens_api.Role.ValueType = tokens_api.ROLE_READ,
        user: str = "",
        lifetime: timedelta | None = None,
    ) -> tuple[tokens_api.Token, str]:
        """Returns the token and its secret, which is made here and never sent. `user` needs `ROLE_USER`."""
        secret = tokens.new_secret()
        request = tokens_api.CreateTokenRequest(
            name=name, role=role, user=user, secret_sha256=tokens.sha256(secret)
        )
        if lifetime is not None:
            request.lifetime.FromTimedelta(lifetime)
        return self._write(request, tokens_api.CreateTokenResponse, "").token, secret

    def revoke_token(self, name: str, *, request_id: str = "") -> None:
        self._write(tokens_api.RevokeTokenRequest(name=name), tokens_api.RevokeTokenResponse, request_id)

    def who_am_i(self) -> api.WhoAmIResponse:
        return self._connection.call(api.WhoAmIRequest(), api.WhoAmIResponse)

    def list_users(self) -> api.ListUsersResponse:
        """Every page, as one reply."""
        whole = api.ListUsersResponse()
        for page in self._pages(api.ListUsersRequest(), api.ListUsersResponse):
            whole.ClearField("defaults")
            whole.MergeFrom(page)
        whole.ClearField("next_page_token")
        return whole

    def create_user(
        self, user: User, *, lifetime: timedelta | None = None
    ) -> tuple[api.CreateUserResponse, str]:
        """Returns the reply, and the secret of the user's first token, which lasts for `lifetime`."""
        secret = tokens.new_secret()
        request = api.CreateUserRequest(user=user, secret_sha256=tokens.sha256(secret))
        if lifetime is not None:
            request.lifetime.FromTimedelta(lifetime)
        return self._write(request, api.CreateUserResponse, ""), secret

    def update_user(
        self, name: str, values: User, fields: Iterable[str], *, append: bool = False, request_id: str = ""
    ) -> User:
        """Replaces these fields with those of `values`, or clears them. With `append`, lists are added to."""
        request = api.UpdateUserRequest(name=name, user=values, fields=several(fields), append=append)
        return self._write(request, api.UpdateUserResponse, request_id).user

    def update_user_defaults(
        self, values: User, fields: Iterable[str], *, append: bool = False, request_id: str = ""
    ) -> User:
        request = api.UpdateUserDefaultsRequest(defaults=values, fields=several(fields), append=append)
        return self._write(request, api.UpdateUserDefaultsResponse, request_id).defaults

    def remove_user(self, name: str, *, request_id: str = "") -> api.Holdings:
        """Revokes their tokens, and returns what they still have."""
        return self._write(api.RemoveUserRequest(name=name), api.RemoveUserResponse, request_id).holdings
