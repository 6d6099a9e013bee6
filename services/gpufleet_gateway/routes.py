"""Reads the HTTP routes that the inventory's protos declare."""

import functools
import importlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import resources

from google.api import annotations_pb2
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor, MethodDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import Message

_PACKAGE = "gpufleet.inventory."


@dataclass(frozen=True)
class Route:
    """An HTTP verb and path, and the gRPC method that serves them."""

    method: MethodDescriptor
    verb: str
    path: str
    # Whether the fields that are not in the path come from the body. If not, they come from the query string.
    has_body: bool
    # The field to send in place of the whole reply. Empty to send the whole reply.
    reply_field: str

    @property
    def grpc_path(self) -> str:
        return f"/{self.method.containing_service.full_name}/{self.method.name}"

    @property
    def request_type(self) -> type[Message]:
        return message_factory.GetMessageClass(self.method.input_type)

    @property
    def reply_type(self) -> type[Message]:
        return message_factory.GetMessageClass(self.method.output_type)

    @property
    def path_fields(self) -> list[FieldDescriptor]:
        return [self.method.input_type.fields_by_name[name] for name in re.findall(r"{(\w+)}", self.path)]

    @property
    def query_fields(self) -> list[FieldDescriptor]:
        fields = [] if self.has_body else self.method.input_type.fields
        return [field for field in fields if field not in self.path_fields and _fits_query_string(field)]


def _fits_query_string(field: FieldDescriptor) -> bool:
    return not field.message_type or field.message_type.full_name == "google.protobuf.Timestamp"


@functools.cache
def commented_protos() -> FileDescriptorSet:
    return FileDescriptorSet.FromString(
        resources.files("gpufleet").joinpath("descriptors.binpb").read_bytes()
    )


def inventory_services() -> Iterator[ServiceDescriptor]:
    for file in commented_protos().file:
        if file.package.startswith(_PACKAGE):
            module = importlib.import_module(file.name.replace("/", ".").removesuffix(".proto") + "_pb2")
            yield from module.DESCRIPTOR.services_by_name.values()


def declared_by(services: Iterable[ServiceDescriptor]) -> Iterator[Route]:
    for method in (method for service in services for method in service.methods):
        rule = method.GetOptions().Extensions[annotations_pb2.http]
        if verb := rule.WhichOneof("pattern"):
            if rule.body not in ("", "*"):
                raise ValueError(f'{method.full_name}: the gateway knows no body but "*"')
            yield Route(method, verb.upper(), getattr(rule, verb), rule.body == "*", rule.response_body)
