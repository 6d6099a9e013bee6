"""Builds the OpenAPI document from the same protos as the routes."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor

import gpufleet
from gpufleet._permissions import needed_for
from gpufleet.common.v1.permission_pb2 import PERMISSION_READ
from gpufleet_gateway.failures import HTTP_STATUS
from gpufleet_gateway.routes import Route, commented_protos

Json = dict[str, Any]

_SCALARS: dict[int, Json] = {
    FieldDescriptor.CPPTYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.CPPTYPE_STRING: {"type": "string"},
    FieldDescriptor.CPPTYPE_FLOAT: {"type": "number", "format": "float"},
    FieldDescriptor.CPPTYPE_DOUBLE: {"type": "number", "format": "double"},
    FieldDescriptor.CPPTYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.CPPTYPE_UINT32: {"type": "integer", "format": "int64", "minimum": 0},
    FieldDescriptor.CPPTYPE_INT64: {"type": "string", "format": "int64"},
    FieldDescriptor.CPPTYPE_UINT64: {"type": "string", "format": "uint64"},
}
_WELL_KNOWN: dict[str, Json] = {
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Struct": {"type": "object"},
    "google.protobuf.Duration": {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?s$"},
}
_ERROR: Json = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": f"The gRPC status, such as {', '.join(HTTP_STATUS)}."},
        "message": {"type": "string", "description": "The cause, for people."},
        "request_id": {"type": "string", "description": "Finds the request in the services' logs."},
    },
}


def document(routes: Iterable[Route]) -> Json:
    schemas: Json = {"Error": _ERROR}
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.verb.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpufleet", "version": gpufleet.__version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: Json) -> Json:
    method = route.method
    reply = (
        _field(method.output_type.fields_by_name[route.reply_field], schemas)
        if route.reply_field
        else _reference(method.output_type, schemas)
    )
    streams = method.server_streaming
    operation: Json = {
        "operationId": method.name,
        "tags": [method.containing_service.name],
        "description": _comment(method.full_name),
        "security": [{}, {"token": []}] if needed_for(method) == PERMISSION_READ else [{"token": []}],
        "parameters": [
            {
                "name": field.name,
                "in": place,
                "required": place == "path",
                "description": _comment(field.full_name),
                "schema": _field(field, schemas),
            }
            for place, fields in (("path", route.path_fields), ("query", route.query_fields))
            for field in fields
        ],
        "responses": {
            "200": {
                "description": "Server-sent events, each with one message as its data."
                if streams
                else "Done.",
                "content": {"text/event-stream" if streams else "application/json": {"schema": reply}},
            },
            "default": {
                "description": "An error.",
                "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
            },
        },
    }
    if route.has_body:
        operation["requestBody"] = {
            "content": {"application/json": {"schema": _reference(method.input_type, schemas)}}
        }
    return operation


def _field(field: FieldDescriptor, schemas: Json) -> Json:
    if field.message_type and field.message_type.GetOptions().map_entry:
        values = _field(field.message_type.fields_by_name["value"], schemas)
        return {"type": "object", "additionalProperties": values}
    named = field.message_type or field.enum_type
    one = _reference(named, schemas) if named else _SCALARS[field.cpp_type]
    if field.type == field.TYPE_BYTES:
        one = one | {"contentEncoding": "base64"}
    return {"type": "array", "items": one} if field.is_repeated else one


def _reference(kind: Descriptor | EnumDescriptor, schemas: Json) -> Json:
    if kind.full_name in _WELL_KNOWN:
        return _WELL_KNOWN[kind.full_name]
    if kind.name not in schemas:
        schema = schemas[kind.name] = {"description": _comment(kind.full_name)}
        schema |= _message(kind, schemas) if isinstance(kind, Descriptor) else _enum(kind)
    return {"$ref": f"#/components/schemas/{kind.name}"}


def _message(message: Descriptor, schemas: Json) -> Json:
    properties = {
        field.name: {**_field(field, schemas), "description": _comment(field.full_name)}
        for field in message.fields
    }
    return {"type": "object", "properties": properties}


def _enum(enum: EnumDescriptor) -> Json:
    return {"type": "string", "enum": [value.name for value in enum.values]}


def _comment(full_name: str) -> str:
    return _comments().get(full_name, "")


@functools.cache
def _comments() -> dict[str, str]:
    return dict(_each_comment())


def _each_comment() -> Iterator[tuple[str, str]]:
    for file in commented_protos().file:
        for place in file.source_code_info.location:
            element: Any = file
            names = [file.package]
            # A path is pairs of a field's number and an index into that field.
            for number, index in zip(place.path[::2], place.path[1::2], strict=False):
                element = getattr(element, element.DESCRIPTOR.fields_by_number[number].name)[index]
                names.append(getattr(element, "name", ""))
            yield ".".join(names), " ".join(place.leading_comments.split())
