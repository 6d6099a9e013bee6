"""Methods that stream both ways, from the blocking client through a relay to a server."""

import asyncio
import contextlib
import itertools

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gpufleet._connection import Connection
from gpufleet._target import find
from gpufleet_rpc import channels, errors, streams
from gpufleet_rpc.server import serving
from tests.support.services import ANY_PORT

FILE = descriptor_pb2.FileDescriptorProto(name="talk.proto", package="test", syntax="proto3")
FILE.message_type.add(name="Piece").field.add(name="data", number=1, type="TYPE_BYTES")
FILE.service.add(name="Talk").method.add(
    name="Talk",
    input_type=".test.Piece",
    output_type=".test.Piece",
    client_streaming=True,
    server_streaming=True,
)
POOL = descriptor_pool.DescriptorPool()
POOL.Add(FILE)
SERVICE = POOL.FindServiceByName("test.Talk")
Piece = message_factory.GetMessageClass(POOL.FindMessageTypeByName("test.Piece"))
LARGE = Piece(data=bytes(streams.CHUNK_BYTES))


@contextlib.asynccontextmanager
async def relayed(talk, tmp_path):
    def serve(function):
        implementation = type("Talk", (), {"Talk": staticmethod(function)})
        return serving("test", {SERVICE: implementation}, lambda _call: None, {ANY_PORT: None})

    async with serve(talk) as [far], channels.connect(far) as channel:
        method = channel.stream_stream("/test.Talk/Talk", Piece.SerializeToString, Piece.FromString)

        async def relay(requests):
            with channels.explained("the far end"):
                async with contextlib.aclosing(streams.conversation(method(), requests)) as replies:
                    async for reply in replies:
                        yield reply

        async with serve(relay) as [near]:
            with contextlib.closing(
                Connection(find(str(near), None, tmp_path, None, True), 15)
            ) as connection:
                yield lambda later: connection.converse(Piece(data=b"first"), later, Piece)


async def test_many_callers_each_get_their_own_bytes_back_in_order(tmp_path):
    async def echo(requests):
        async for request in requests:
            yield request
        yield Piece(data=b"last")

    async with relayed(echo, tmp_path) as converse:
        sent = [[Piece(data=f"{caller} {number}".encode()) for number in range(50)] for caller in range(6)]
        got = await asyncio.gather(*(asyncio.to_thread(list, converse(pieces)) for pieces in sent))
    assert got == [[Piece(data=b"first"), *pieces, Piece(data=b"last")] for pieces in sent]


async def test_a_server_that_does_not_read_holds_the_caller_up(tmp_path):
    count, go_on = itertools.count(), asyncio.Event()

    async def stalls(requests):
        await go_on.wait()
        yield Piece(data=str(len([None async for _ in requests])).encode())

    async with relayed(stalls, tmp_path) as converse:
        taken = []
        pieces = (taken.append(next(count)) or LARGE for _ in range(400))
        replies = asyncio.create_task(asyncio.to_thread(list, converse(pieces)))
        seen = -1
        while seen != (seen := len(taken)) or not seen:  # noqa: ASYNC110
            await asyncio.sleep(0.3)
        go_on.set()
        assert await replies == [Piece(data=b"401")]
    assert seen < 200


async def test_a_refusal_in_the_middle_of_a_flood_keeps_its_words(tmp_path):
    async def fills_up(requests):
        for _ in range(3):
            await anext(requests)
        raise errors.FailedPreconditionError("The disk is full.")
        yield

    async with relayed(fills_up, tmp_path) as converse:
        for _ in range(30):
            with pytest.raises(errors.FailedPreconditionError, match="The disk is full"):
                await asyncio.to_thread(list, converse(itertools.repeat(LARGE)))


async def test_a_failure_of_the_callers_own_is_raised_and_ends_the_far_end(tmp_path):
    begun, ended, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()

    async def waits(_requests):
        begun.set()
        try:
            await asyncio.Event().wait()
            yield
        finally:
            ended.set()

    def unreadable():
        asyncio.run_coroutine_threadsafe(begun.wait(), loop).result()
        yield LARGE
        raise OSError("Input/output error")

    async with relayed(waits, tmp_path) as converse:
        with pytest.raises(OSError, match="Input/output"):
            await asyncio.to_thread(list, converse(unreadable()))
        await ended.wait()


async def test_a_stream_with_no_first_message_or_with_garbage_is_refused():
    class Talk:
        async def Talk(self, requests):
            yield await streams.first(requests)

    async with (
        serving("test", {SERVICE: Talk()}, lambda _call: None, {ANY_PORT: None}) as [address],
        channels.connect(address) as channel,
    ):
        for sent, words in ([], "did not come"), ([b"\xff"], "is no Piece"), ([b"\x10\x01"], "(?i)upgrade"):
            with pytest.raises(grpc.RpcError, match=words):
                await channel.stream_stream("/test.Talk/Talk")(iter(sent)).read()
