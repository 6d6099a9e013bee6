"""Listing the fleet, by the CLI and through the gateway."""

import http.client
import json
from collections.abc import Iterator

from google.protobuf.json_format import MessageToJson

from benchmarks.harness import ANY_PORT, GPUFLEET, IMPORT_GRPC, Bench, Result, median_ms, wait_until
from gpufleet.client import Client
from gpufleet.inventory.v1.inventory_service_pb2 import ListInstancesResponse


def cli(bench: Bench) -> Iterator[Result]:
    _fleet(bench, 10)
    measured, baseline = median_ms(30, lambda: bench.run(GPUFLEET, "fleet"), lambda: bench.run(*IMPORT_GRPC))
    yield Result("gpufleet fleet, 10 hosts", measured, baseline, "import grpc", "ms", 3)


def gateway(bench: Bench) -> Iterator[Result]:
    reply = _fleet(bench, 1000)
    connection = http.client.HTTPConnection(bench.start(GPUFLEET, "gateway", *ANY_PORT).said)

    def get() -> bytes:
        connection.request("GET", "/v1/instances?page_size=1000")
        return connection.getresponse().read()

    if len(json.loads(get())["instances"]) != 1000:
        raise RuntimeError("The gateway does not list every host in one page.")
    measured, baseline = median_ms(15, get, lambda: MessageToJson(reply, indent=None))
    yield Result("GET /v1/instances, 1,000 hosts", measured, baseline, "MessageToJson", "ms", 0.2)


def _fleet(bench: Bench, hosts: int) -> ListInstancesResponse:
    with Client(bench.inventory()) as client:
        bench.start(GPUFLEET, "simulate", "--hosts", str(hosts), until="(Simulating)")
        wait_until(lambda: sum(len(each.info.accelerators) for each in client.list_instances()) == 8 * hosts)
        return ListInstancesResponse(instances=client.list_instances())
