"""Converts an HTTP request to a protobuf request message."""

import json
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from starlette.exceptions import HTTPException
from starlette.requests import Request

from gpufleet_gateway.routes import Route
from gpufleet_rpc.errors import InvalidArgumentError, printable, quoted

MAX_BODY_BYTES = 2**20
MAX_NESTING = 32


async def request_message(route: Route, request: Request) -> Message:
    fields = await _body(request)
    if fields and not route.has_body:
        raise InvalidArgumentError("This route takes no body. Put its fields in the query string.")
    fields |= _query(route, request) | request.path_params
    # A browser that reconnects sends its position in the stream as a header.
    if "last-event-id" in request.headers and "resume_token" in route.method.input_type.fields_by_name:
        fields["resume_token"] = request.headers["last-event-id"]
    _check_shapes(route.method.input_type, fields, "")
    try:
        return json_format.ParseDict(fields, route.request_type(), max_recursion_depth=MAX_NESTING)
    except (json_format.ParseError, ValueError, TypeError, OverflowError, SystemError) as error:
        reason = printable(" ".join(str(error)[:400].split()))
        raise InvalidArgumentError(f"The request is not valid. {reason}") from None


def _check_shapes(message: Descriptor, fields: dict[str, Any], prefix: str) -> None:
    """Protobuf's own error quotes what stands in place of an object or an array, and that may be a secret."""
    known = {name: field for field in message.fields for name in (field.json_name, field.name)}
    for name, value in fields.items():
        if (field := known.get(name)) is None or value is None:
            continue
        path, inner = prefix + name, field.message_type
        if inner and inner.GetOptions().map_entry:
            _require(dict, value, path)
        elif field.is_repeated:
            _require(list, value, path)
            if inner:
                for index, item in enumerate(value):
                    _check_message(inner, item, f"{path}[{index}]")
        elif inner:
            _check_message(inner, value, path)


def _check_message(message: Descriptor, value: Any, path: str) -> None:
    if message.full_name == "google.protobuf.Struct":
        _require(dict, value, path)
    # Protobuf's other types, such as a time, have forms of their own.
    elif message.file.package != "google.protobuf":
        _require(dict, value, path)
        _check_shapes(message, value, f"{path}.")


def _require(shape: type, value: Any, path: str) -> None:
    if not isinstance(value, shape):
        wanted = 'object, as in {"NAME": ...}' if shape is dict else "array, as in [...]"
        raise InvalidArgumentError(f"The request is not valid. The field {path} must be a JSON {wanted}.")


async def _body(request: Request) -> dict[str, Any]:
    too_large = HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        fields = json.loads(body.strip() or "{}", object_pairs_hook=_without_duplicates)
    except ValueError as error:
        raise InvalidArgumentError(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise InvalidArgumentError(f"The body is nested deeper than the limit of {MAX_NESTING}.") from None
    if not isinstance(fields, dict):
        raise InvalidArgumentError("The body must be a JSON object.")
    return fields


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {quoted(key)} is given twice")
        fields[key] = value
    return fields


def _query(route: Route, request: Request) -> dict[str, Any]:
    """The fields in the query string.

    An unknown parameter is refused, since ignoring a misspelt filter would list everything.
    """
    known = {name: field for field in route.query_fields for name in (field.json_name, field.name)}
    fields: dict[str, Any] = {}
    for name, text in request.query_params.multi_items():
        if name not in known:
            takes = ", ".join(field.name for field in route.query_fields) or "none"
            raise InvalidArgumentError(f"There is no parameter {quoted(name)}. This route takes {takes}.")
        field = known[name]
        if field.is_repeated:
            fields.setdefault(field.name, []).append(_value(field, text))
        elif field.name in fields:
            raise InvalidArgumentError(f"The parameter {field.name} is given twice.")
        else:
            fields[field.name] = _value(field, text)
    return fields


def _value(field: FieldDescriptor, text: str) -> str | bool:
    return {"true": True, "false": False}.get(text, text) if field.type == field.TYPE_BOOL else text
