"""Reads and describes the `expect` section of a fleet file."""

from gpufleet.inventory.v1.fleet_service_pb2 import Expectation
from gpufleet_documents import Node
from gpufleet_drivers.versions import parse_range
from gpufleet_offers.spec import parse_gpu
from gpufleet_rpc.errors import InvalidArgumentError

_PARSERS = {"driver": parse_range, "gpu": parse_gpu}


def read(node: Node) -> Expectation:
    if not isinstance(node.value, dict):
        raise node.expected("a map", 'Write it like `expect: {driver: ">=570", gpu: "H100:8"}`.')
    texts = {}
    for key, value in node.fields(_PARSERS).items():
        texts[key] = value.text()
        try:
            _PARSERS[key](texts[key])
        except InvalidArgumentError as error:
            raise value.place.error(str(error)) from None
    return Expectation(**texts)


def in_words(expect: Expectation) -> str:
    return " and ".join(f"{field.name} {value}" for field, value in expect.ListFields()) or "nothing"
