"""What must hold during the faults, and once they have passed."""

import asyncio
import contextlib
import time

import grpc
import httpx
from google.protobuf.json_format import ParseDict

from gpufleet.common.v1.execution_pb2 import EXECUTION_STATE_ENDED
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet.inventory.v1.inventory_service_pb2 import ListInstancesRequest, ListInstancesResponse
from gpufleet.inventory.v1.inventory_service_pb2_grpc import InventoryServiceStub
from gpufleet.inventory.v1.token_service_pb2 import ListTokensRequest
from gpufleet.inventory.v1.token_service_pb2_grpc import TokenServiceStub
from tests.support.faults import job_promises
from tests.support.waiting import PATIENCE


async def keep_auditing(fleet, host, load):
    while True:
        job_promises.check_nothing_twice(fleet.evidence)
        with contextlib.suppress(grpc.RpcError):
            await _audit(host, load)
        await asyncio.sleep(0.3)


async def _audit(host, load):
    """The shim has every write that stood acknowledged all the while that it was being asked."""
    held, cordon = dict(load.held), load.cordons.get(host.name)
    report = await host.report()
    usage = report.usage
    holding = [*usage.allocations, *(one for one in usage.executions if one.state != EXECUTION_STATE_ENDED)]
    booked = [gpu for each in holding for gpu in each.accelerator_ids]
    assert len(booked) == len(set(booked)), f"held twice on {host.name}: {holding}"
    on_shim = {each.id: each.accelerator_ids for each in usage.allocations}
    for each in held.values():
        if each.instance == host.name and each.id in load.held:
            assert on_shim.get(each.id) == each.accelerator_ids, (
                f"an acknowledged allocation was lost: {each}"
            )
    if cordon is not None and cordon is load.cordons.get(host.name):
        found = [
            [gpu, each.cordon_reason] for gpu, each in enumerate(usage.accelerators) if each.cordon_reason
        ]
        assert found == ([cordon] if cordon else []), f"an acknowledged cordon was lost on {host.name}"
    return report


async def come_true(fleet, load):
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            jobs = await job_promises.agreed_and_ended(fleet)
            await _check_agreement(fleet, load)
            break
        except (AssertionError, grpc.RpcError, httpx.HTTPError):
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.5)
    await job_promises.check_each_ran_once(fleet, load, jobs)
    await load.allocate_the_rest()


async def _check_agreement(fleet, load):
    reports = {host.name: await _audit(host, load) for host in fleet.hosts}
    on_shims = {each.id for report in reports.values() for each in report.usage.allocations}
    assert on_shims == load.held.keys(), "a shim holds what no client does"
    for name, report in reports.items():
        assert not report.usage.executions, f"{name} still reports a job"
        holders = {holder.name for use in report.usage.accelerators for holder in use.holders}
        assert holders <= load.held.keys(), f"a GPU of {name} stays held"
    listings = {"the watcher": load.watched.values()}
    page = (await fleet.http.get("/v1/instances")).raise_for_status().json()
    listings["the gateway"] = ParseDict(page, ListInstancesResponse()).instances
    for replica, channel in zip(fleet.replicas, fleet.channels, strict=True):
        listed = await InventoryServiceStub(channel).ListInstances(ListInstancesRequest(), timeout=5)
        listings[replica.name] = listed.instances
        tokens = (
            await TokenServiceStub(channel).ListTokens(ListTokensRequest(), metadata=fleet.admin, timeout=5)
        ).tokens
        assert {each.name for each in tokens} == {"admin", *load.tokens}, f"{replica} has other tokens"
    for source, listing in listings.items():
        listed = {each.name: each for each in listing}
        assert listed.keys() == {"rogue", *reports, *load.added}, f"{source} has other hosts"
        assert {name: listed[name].id for name in load.added} == load.added, source
        assert listed["rogue"].info.hostname == "recovered", source
        for name, report in reports.items():
            known = listed[name]
            assert (known.status, known.gpu_driver.version) == (INSTANCE_STATUS_ONLINE, load.drivers[name]), (
                source
            )
            for part in ("info", "health", "usage"):
                assert getattr(known, part) == getattr(report, part), f"{source} disagrees with {name}"


def check_no_service_failed(fleet):
    for service in fleet.services:
        service.check_is_alive()
        for life in service.lives:
            failures = [line for line in life.stderr.splitlines() if "Traceback" in line]
            assert not failures, f"{service}: {failures[0]}".replace("\\n", "\n")
