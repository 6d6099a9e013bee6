"""What happens around every call: the request id, the guard, the limits, and errors as statuses.

A method takes the request, and the principal too if the server's guard names one. It returns a message, or
one that is serialized already. It is a write unless its proto says `NO_SIDE_EFFECTS`. One that streams both
ways takes an iterator, which reads each request on demand, so a slow method holds up its caller.
"""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf import descriptor_pb2, message_factory, unknown_fields
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from gpufleet_rpc import bulk, errors, limits, logs, request_ids
from gpufleet_rpc.request_counts import RequestCounts

Context = grpc.aio.ServicerContext[Any, Any]
Reply = Message | bytes

# How soon an open stream ends once its token is revoked or has expired.
RECHECK_SECONDS = 1.0
_LONGEST_ADDRESS = 64
_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclass(slots=True)
class Call:
    """What a guard decides on."""

    context: Context
    # Without its service, such as `ListInstances`.
    method: str
    metadata: dict[str, str | bytes]
    # None for gRPC's own health checks and reflection.
    descriptor: MethodDescriptor | None
    # The guard fills these in.
    principal: object = None
    token_name: str = ""
    is_unlimited: bool = False

    def arguments(self, request: Message | AsyncIterator[Message]) -> tuple[object, ...]:
        return (request,) if self.principal is None else (request, self.principal)

    @property
    def is_over_tls(self) -> bool:
        return b"ssl" in self.context.auth_context().get("transport_security_type", ())


# Raises if the caller may not make the call.
Guard = Callable[[Call], None]


def is_write(method: MethodDescriptor) -> bool:
    return method.GetOptions().idempotency_level != descriptor_pb2.MethodOptions.NO_SIDE_EFFECTS


def cancelled_with_caller(method: _Method) -> _Method:
    """Marks a write that is cancelled when its caller hangs up, and that guards its own work."""
    vars(method)["is_cancellable"] = True
    return method


class Deferred:
    """Implementations that are made at the first call, so that their code takes no memory until then."""

    def __init__(self, make: Callable[[], tuple[object, ...]]) -> None:
        self._made = functools.cache(make)

    def __getattr__(self, name: str) -> Any:
        return _function(self._made(), name)


def _function(parts: tuple[object, ...], name: str) -> Any:
    return next((function for part in parts if (function := getattr(part, name, None))), None)


class Handlers:
    """The methods of one server."""

    def __init__(self, name: str, guard: Guard, counts: RequestCounts | None = None) -> None:
        self._log = logs.logger(name)
        self._guard = guard
        self._counts = counts or RequestCounts()
        self._rate = limits.RequestRate(limits.REQUEST_BURST, limits.REQUESTS_PER_SECOND)
        self._streams = limits.OpenStreams()
        self._writes: set[asyncio.Future[Reply]] = set()

    def of(self, service: ServiceDescriptor, implementation: object) -> grpc.GenericRpcHandler:
        """The implementation may be a tuple of objects, each with some of the methods, a `Deferred` last."""
        parts = implementation if isinstance(implementation, tuple) else (implementation,)
        finders = {
            method: functools.cache(functools.partial(_function, parts, method.name))
            for method in service.methods
        }
        is_deferred = isinstance(parts[-1], Deferred)
        if missing := [method.name for method, find in finders.items() if not (is_deferred or find())]:
            raise NotImplementedError(f"Nothing implements {', '.join(missing)} of {service.full_name}.")
        handlers = {
            method.name: (self._stream if method.server_streaming else self._unary)(method, find)
            for method, find in finders.items()
        }
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    @asynccontextmanager
    async def admitting_read(self, method: str, context: Context, *, is_stream: bool) -> AsyncIterator[None]:
        """For the services that come from gRPC's own packages. No rate holds for health checks."""
        call = _call(context, method, None)
        try:
            self._guard(call)
            with self._open_stream(call) if is_stream else nullcontext():
                async with self._while_allowed(call):
                    yield
        except errors.GpufleetError as error:
            await _refuse(context, error)

    async def finish_writes(self, seconds: float) -> None:
        if self._writes:
            await asyncio.wait(self._writes, timeout=seconds)

    def _unary(
        self, method: MethodDescriptor, find: Callable[[], Callable[..., Awaitable[Reply]]]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        parse, writes = _parser(method), is_write(method)

        async def handle(data: bytes, context: Context) -> Reply:
            try:
                with self._counts.counting(method.name):
                    call = _call(context, method.name, method)
                    self._admit(call)
                    function = find()
                    work = function(*call.arguments(parse(data)))
                    return await (self._write(work, hasattr(function, "is_cancellable")) if writes else work)
            except Exception as error:
                await self._abort(method, context, error)

        return grpc.unary_unary_rpc_method_handler(handle, response_serializer=_serialize)

    def _stream(
        self, method: MethodDescriptor, find: Callable[[], Callable[..., AsyncIterator[Reply]]]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        parse = _parser(method)
        can_resume = "resume_token" in method.input_type.fields_by_name

        # Not a generator: gRPC would leave one to the garbage collector, still counted as open.
        async def handle(data: Any, context: Context) -> None:
            # gRPC sends a status only after the last reply. Until that is read, the stream counts as open.
            with ExitStack() as held:
                try:
                    with self._counts.counting(method.name):
                        call = _call(context, method.name, method)
                        self._admit(call)
                        function = find()
                        takes_data = hasattr(function, "takes_data")
                        request = (
                            _requests(context, parse, takes_data) if method.client_streaming else parse(data)
                        )
                        held.enter_context(self._open_stream(call))
                        replies = function(*call.arguments(request))
                        closing = aclosing(replies) if isinstance(replies, AsyncGenerator) else nullcontext()
                        async with closing, self._while_allowed(call):
                            async for reply in replies:
                                self._guard(call)
                                await _send(context, reply, limits.STALLED_SECONDS if can_resume else None)
                except Exception as error:
                    await self._abort(method, context, error)

        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.unary_stream_rpc_method_handler(handle)

    def _admit(self, call: Call) -> None:
        request_ids.adopt(call.metadata.get(request_ids.HEADER))
        self._log.debug("request", method=call.method)
        self._guard(call)
        if not call.is_unlimited:
            # By connection, so that a runaway script does not stop others with its token or address.
            self._rate.count((call.context.peer(), call.token_name, _forwarded_for(call)))

    @asynccontextmanager
    async def _while_allowed(self, call: Call) -> AsyncIterator[None]:
        """Breaks the block off with the guard's refusal, even if it has nothing to send."""
        if not call.token_name:
            yield
            return
        loop, refusals = asyncio.get_running_loop(), list[errors.GpufleetError]()
        timer: asyncio.Handle

        def check() -> None:
            nonlocal timer
            try:
                self._guard(call)
                timer = loop.call_later(RECHECK_SECONDS, check)
            except errors.GpufleetError as refusal:
                refusals.append(refusal)
                cutoff.reschedule(loop.time())

        timer = loop.call_later(RECHECK_SECONDS, check)
        try:
            async with asyncio.timeout(None) as cutoff:
                yield
        except TimeoutError as error:
            raise refusals[0] if refusals else error from None
        finally:
            timer.cancel()

    def _open_stream(self, call: Call) -> AbstractContextManager[None]:
        if call.is_unlimited:
            return nullcontext()
        address = _forwarded_for(call) or _without_port(call.context.peer())
        return self._streams.holding(call.method, limits.Caller(call.token_name, address))

    async def _write(self, work: Awaitable[Reply], is_cancellable: bool) -> Reply:
        """A caller that hangs up cannot stop a write half-way."""
        task = asyncio.ensure_future(work)
        self._writes.add(task)
        task.add_done_callback(self._writes.discard)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.add_done_callback(self._log_unheard)
            if is_cancellable:
                task.cancel()
            raise
        return task.result()

    def _log_unheard(self, write: asyncio.Future[Reply]) -> None:
        error = None if write.cancelled() else write.exception()
        if isinstance(error, errors.GpufleetError):
            self._log.info("request refused after its caller left", code=error.code, reason=str(error))
        elif error:
            self._log.error("request failed after its caller left", exc_info=error)

    async def _abort(self, method: MethodDescriptor, context: Context, error: Exception) -> NoReturn:
        if isinstance(error, errors.GpufleetError):
            # A flood of requests must not become a flood of lines.
            log = self._log.debug if isinstance(error, errors.TooManyRequestsError) else self._log.info
            log("request refused", method=method.name, code=error.code, reason=str(error))
            await _refuse(context, error)
        self._log.error("request failed", method=method.name, exc_info=error)
        message = f"The server failed. Its log has the cause, under request id {request_ids.current.get()}."
        await context.abort(grpc.StatusCode.INTERNAL, message)


def _call(context: Context, method: str, descriptor: MethodDescriptor | None) -> Call:
    return Call(context, method, dict(context.invocation_metadata() or ()), descriptor)


def _parser(method: MethodDescriptor) -> Callable[[bytes], Message]:
    request_type, writes = message_factory.GetMessageClass(method.input_type), is_write(method)

    def parse(data: bytes) -> Message:
        try:
            request = request_type.FromString(data)
        except DecodeError:
            raise errors.InvalidArgumentError(f"The request is no {method.input_type.name}.") from None
        if writes and _has_unknown_fields(request):
            raise errors.FailedPreconditionError(errors.UNKNOWN_FIELDS)
        return request

    return parse


async def _requests(
    context: Context, parse: Callable[[bytes], Message], takes_data: bool
) -> AsyncIterator[Any]:
    is_data_due = False
    try:
        while isinstance(data := await context.read(), bytes):
            yield (is_data_due and bulk.Data.parse(data)) or parse(data)
            is_data_due = takes_data
    except grpc.aio.BaseError:
        raise asyncio.CancelledError from None


def _forwarded_for(call: Call) -> str:
    return str(call.metadata.get(limits.FORWARDED_FOR, ""))[:_LONGEST_ADDRESS]


def _without_port(peer: str) -> str:
    """gRPC writes `ipv4:127.0.0.1:5000`, `ipv6:%5B::1%5D:5000` or `unix:`."""
    kind, _, place = peer.partition(":")
    return unquote(place).rpartition(":")[0].strip("[]") or kind


async def _refuse(context: Context, error: errors.GpufleetError) -> NoReturn:
    # By the request id, `channels.explain` tells a refusal from a failure of gRPC's own.
    trailers = request_ids.metadata()
    if isinstance(error, errors.TooManyRequestsError):
        trailers += ((limits.RETRY_AFTER, str(error.retry_after_seconds)),)
    context.set_trailing_metadata(trailers)
    await context.abort(grpc.StatusCode[error.code], str(error)[: errors.MAX_MESSAGE_LENGTH])


async def _send(context: Context, reply: Reply, seconds: float | None) -> None:
    try:
        async with asyncio.timeout(seconds):
            await context.write(_serialize(reply))
    except TimeoutError:
        raise errors.UnavailableError(
            f"The watch was dropped, as nothing was read for {seconds:g} s. Resume it with its last token."
        ) from None
    except grpc.aio.BaseError:
        # The caller has hung up, or the server is stopping. Neither is a failure.
        raise asyncio.CancelledError from None


def _serialize(reply: Reply) -> bytes:
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


def _has_unknown_fields(message: Message) -> bool:
    def parts(value: Any) -> Any:
        return [value] if isinstance(value, Message) else getattr(value, "values", lambda: value)()

    nested = (part for field, value in message.ListFields() if field.message_type for part in parts(value))
    return len(unknown_fields.UnknownFieldSet(message)) > 0 or any(
        isinstance(part, Message) and _has_unknown_fields(part) for part in nested
    )
