"""Converts protobuf messages to the JSON that both the gateway and `-o json` give."""

from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message


def to_dict(message: Message) -> dict[str, Any]:
    """False, zero and empty lists are written. Only what is unknown is left out."""
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
