"""Measures the time and the bytes that listing the fleet takes, by the CLI and through the gateway."""

import gzip
import http.client
import json
from collections.abc import Callable, Iterator

from google.protobuf.json_format import MessageToJson

from benchmarks.harness import ANY_PORT, GPUFLEET, IMPORT_GRPC, Bench, Result, median_ms, wait_until
from gpufleet.client import Client
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_VIEW_BASIC
from gpufleet.inventory.v1.inventory_service_pb2 import ListInstancesResponse


def cli(bench: Bench) -> Iterator[Result]:
    _fleet(bench, 10)
    measured, baseline = median_ms(30, lambda: bench.run(GPUFLEET, "fleet"), lambda: bench.run(*IMPORT_GRPC))
    yield Result("gpufleet fleet, 10 hosts", measured, baseline, "import grpc", "ms", 3)


def gateway(bench: Bench) -> Iterator[Result]:
    reply, get = _fleet(bench, 1000), _listing(bench)
    plain, compressed, baseline = median_ms(
        15,
        lambda: get("FULL", "identity"),
        lambda: get("FULL", "gzip"),
        lambda: MessageToJson(reply, indent=None),
    )
    yield Result("GET /v1/instances, 1,000 hosts", plain, baseline, "MessageToJson", "ms", 0.2)
    yield Result("The same with gzip", compressed, baseline, "MessageToJson", "ms", 0.2)


def basic_view(bench: Bench) -> Iterator[Result]:
    full, get = _fleet(bench, 1000), _listing(bench)
    with Client(bench.environment["GPUFLEET_SERVER"]) as client:
        basic = ListInstancesResponse(instances=client.list_instances(view=INSTANCE_VIEW_BASIC))
    full_json = len(get("FULL", "identity"))
    for form, size, full_size, target in (
        ("gRPC", basic.ByteSize(), full.ByteSize(), 1 / 5),
        ("JSON", len(get("BASIC", "identity")), full_json, 1 / 5),
        ("JSON with gzip", len(get("BASIC", "gzip")), full_json, 1 / 20),
    ):
        what = f"Basic view, 1,000 hosts, {form}"
        yield Result(what, size / 1000, full_size / 1000, "the full view", "kB", target)


def _listing(bench: Bench) -> Callable[[str, str], bytes]:
    """Starts a gateway. The function gives its listing of 1,000 hosts, in a view and an encoding."""
    connection = http.client.HTTPConnection(bench.start(GPUFLEET, "gateway", *ANY_PORT).said)

    def get(view: str, encoding: str) -> bytes:
        path = f"/v1/instances?page_size=1000&view=INSTANCE_VIEW_{view}"
        connection.request("GET", path, headers={"Accept-Encoding": encoding})
        return connection.getresponse().read()

    for view in ("FULL", "BASIC"):
        if len(json.loads(gzip.decompress(get(view, "gzip")))["instances"]) != 1000:
            raise RuntimeError("The gateway does not list every host in one page.")
    return get


def _fleet(bench: Bench, hosts: int) -> ListInstancesResponse:
    with Client(bench.inventory()) as client:
        bench.start(GPUFLEET, "simulate", "--hosts", str(hosts), until="(Simulating)")
        wait_until(
            lambda: sum(len(instance.info.accelerators) for instance in client.list_instances()) == 8 * hosts
        )
        return ListInstancesResponse(instances=client.list_instances())
