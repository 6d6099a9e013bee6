"""How the client's calls travel: the channel, the token and the retries."""

import random
import threading
import time
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message

from gpufleet._target import Target
from gpufleet_rpc import channels, defaults, errors, request_ids
from gpufleet_rpc.tls import ClientTls

Reply = TypeVar("Reply", bound=Message)
Item = TypeVar("Item")

_ATTEMPTS = 3
_RETRY_SECONDS = 2
_TRUST_IT = "Set GPUFLEET_CA_CERT to a copy of keys/ca.crt from its state folder."
_NOT_AS_PINNED = (
    "It is not the server that your login line was made for, so your token was not sent. "
    "Check the address, or ask an admin for a new line."
)
_LOG_OUT = "That token is from your login, which `gpufleet logout` forgets."
_NO_QUEUE = (
    "The inventory at {} is too old to have a job queue. Upgrade gpufleet there, or check the address."
)
_START_IT = "Start it with `gpufleet up` or `gpufleet inventory`, or set GPUFLEET_SERVER to where it runs."


class Connection:
    def __init__(self, target: Target, timeout: float) -> None:
        self._address, self._trust, self._token = target.address, target.trust, target.token
        self._timeout, self._is_logged_in = timeout, target.token_is_the_logins
        self._resources = ExitStack()
        # Left until the interpreter ends, a channel that has streamed waits for ever for its own thread.
        weakref.finalize(self, self._resources.close)
        self._channels: dict[ClientTls | None, Any] = {}
        self._working: tuple[Any, bool] | None = None

    def close(self) -> None:
        self._resources.close()

    def call(
        self, request: Message, reply_type: type[Reply], least_seconds: float = 0, *, identify: bool = False
    ) -> Reply:
        """With `identify`, a read that would go without a token tries the admin token first."""
        method = _method_that_takes(request)
        if identify and not self._token and self._stored_token():
            with suppress(errors.UnauthenticatedError):
                return self._call(method, request, reply_type, least_seconds, identify=True)
        return self._call(method, request, reply_type, least_seconds, identify=False)

    def _call(
        self,
        method: MethodDescriptor,
        request: Message,
        reply_type: type[Reply],
        least_seconds: float,
        *,
        identify: bool,
    ) -> Reply:
        def attempt() -> Reply:
            with self._prepared(method, identify) as (channel, path, metadata):
                timeout = max(self._timeout, least_seconds)
                reply = channel.unary_unary(path)(request.SerializeToString(), timeout, metadata)
                return reply_type.FromString(reply)

        # Every write carries a request id, so every call is safe to repeat. A library for this would add
        # to the start-up time of every command.
        deadline = time.monotonic() + _RETRY_SECONDS
        for _ in range(_ATTEMPTS - 1):
            try:
                return attempt()
            except errors.UnavailableError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(random.uniform(0.15, 0.3))
        return attempt()

    def stream(self, request: Message, reply_type: type[Reply]) -> Generator[Reply, None, None]:
        with self._prepared(_method_that_takes(request)) as (channel, path, metadata):
            replies = channel.unary_stream(path)(request.SerializeToString(), metadata=metadata)
            try:
                yield from map(reply_type.FromString, replies)
            finally:
                replies.cancel()

    def converse(
        self, first: Message, later: Iterable[Message], reply_type: type[Reply]
    ) -> Generator[Reply, None, None]:
        """gRPC reads `later` in a thread of its own, as fast as the server takes them."""
        failures: list[Exception] = []
        begun = threading.Event()

        def requests() -> Iterator[bytes]:
            yield first.SerializeToString()
            try:
                yield from (request.SerializeToString() for request in later)
            except Exception as error:
                # Left to gRPC, it would be logged with a traceback and become UNKNOWN.
                failures.append(error)
                begun.wait()
                replies.cancel()

        with self._prepared(_method_that_takes(first)) as (channel, path, metadata):
            replies = channel.stream_stream(path)(requests(), metadata=metadata)
            begun.set()
            try:
                yield from map(reply_type.FromString, replies)
            except grpc.RpcError:
                if not failures:
                    raise
            finally:
                replies.cancel()
        if failures:
            raise failures[0]

    @contextmanager
    def _prepared(
        self, method: MethodDescriptor, identify: bool = False
    ) -> Iterator[tuple[Any, str, list[tuple[str, str]]]]:
        channel, has_tls = self._working = self._working or self._open()
        is_read = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
        # The admin token leaves its file only when it is needed.
        needs_token = identify or has_tls or not is_read
        token = (self._token or (self._stored_token() if needs_token else "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise errors.UnauthenticatedError("The token holds characters that no token has.")
        metadata = [*request_ids.metadata(), *([("authorization", f"Bearer {token}")] if token else [])]
        peer = f"the inventory at {self._address}"
        try:
            with channels.explained(peer):
                yield channel, f"/{method.containing_service.full_name}/{method.name}", metadata
        except (errors.UnauthenticatedError, errors.PermissionDeniedError) as error:
            # An admin may have tried a user's line, and a removed user can still read on loopback.
            if self._is_logged_in and (error.code == "UNAUTHENTICATED" or self._stored_token()):
                raise type(error)(f"{error} {_LOG_OUT}") from None
            raise
        except errors.UnimplementedError as error:
            if method.containing_service.name == "JobService" and "does not know this request" in str(error):
                raise errors.UnimplementedError(_NO_QUEUE.format(self._address)) from None
            raise
        except errors.UnavailableError as error:
            # It may come back with TLS, or without.
            self._working = None
            mismatches = (channels.UNTRUSTED, channels.MISNAMED, channels.PLAIN)
            if self._trust.pinned and str(error) in (channels.cannot_reach(peer, why) for why in mismatches):
                raise errors.UnavailableError(f"{error} {_NOT_AS_PINNED}") from None
            if str(error) == channels.cannot_reach(peer, channels.UNTRUSTED):
                raise errors.UnavailableError(f"{error} {_TRUST_IT}") from None
            if str(error) == channels.cannot_reach(peer, channels.CLOSED) and self._address.is_local:
                raise errors.UnavailableError(f"{error} {_START_IT}") from None
            raise

    def _open(self) -> tuple[Any, bool]:
        tls = self._trust.choose(self._address)
        if tls not in self._channels:
            self._channels[tls] = self._resources.enter_context(channels.connect_blocking(self._address, tls))
        return self._channels[tls], tls is not None

    def _stored_token(self) -> str:
        try:
            return (self._trust.state_dir / defaults.ADMIN_TOKEN).read_text(errors="replace")
        except OSError:
            return ""


def must_be_iterated(name: str, stream: Iterator[Item]) -> Generator[Item, None, None]:
    """For a stream that changes something. Like a coroutine that nobody awaits, it warns if dropped."""

    def items() -> Generator[Item, None, None]:
        reminder.detach()
        yield from stream

    generator = items()
    message = f"The result of {name}() was never iterated, so nothing was done."
    reminder = weakref.finalize(generator, warnings.warn, message, RuntimeWarning, 2)
    return generator


def _method_that_takes(request: Message) -> Any:
    services = request.DESCRIPTOR.file.services_by_name.values()
    methods = (method for service in services for method in service.methods)
    return next(method for method in methods if method.input_type is request.DESCRIPTOR)
