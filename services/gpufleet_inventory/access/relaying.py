"""Calls a shim for a stream of bytes, whose data the inventory passes on without parsing it."""

import operator
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import FileDescriptor

from gpufleet_inventory.hosts.shim_client import ShimClient
from gpufleet_rpc import bulk


def method(shim: ShimClient, proto: FileDescriptor, name: str) -> Any:
    """A method of the file's one service. It takes and gives `bulk.Data` beside its own messages."""
    [service] = proto.services_by_name.values()
    described = service.methods_by_name[name]
    parser = bulk.Parser(message_factory.GetMessageClass(described.output_type))

    def of(channel: Any) -> Any:
        kind = channel.stream_stream if described.client_streaming else channel.unary_stream
        return kind(
            f"/{service.full_name}/{name}", operator.methodcaller("SerializeToString"), parser.FromString
        )

    return shim.stub(of)
