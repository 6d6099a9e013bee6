"""Talking to one shim, of any age."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from gpufleet.common.v1.readings_pb2 import Readings
from gpufleet.inventory.v1.inventory_service_pb2 import ListInstancesRequest, ListInstancesResponse
from gpufleet.shim.v1 import instance_info_service_pb2 as info_api
from gpufleet.shim.v1.certificate_service_pb2 import RenewCertificateRequest, RenewCertificateResponse
from gpufleet.shim.v1.health_service_pb2 import GetHealthRequest, GetHealthResponse
from gpufleet.shim.v1.readings_service_pb2 import GetReadingsRequest, GetReadingsResponse
from gpufleet_inventory.hosts.observations import Facts
from gpufleet_rpc import channels, errors, request_ids

CALL_SECONDS = 10.0
# A shim that has just started answers once its first detection is over, which takes up to 25 s.
FIRST_REPORT_SECONDS = 30.0
_HEALTH = "/grpc.health.v1.Health/Check"
_WORKLOAD = "/gpufleet.shim.v1.WorkloadService"
_INFO = "/gpufleet.shim.v1.InstanceInfoService"

_Reply = TypeVar("_Reply", bound=Message)


class ShimClient:
    """Replies are decoded here, as gRPC would only log one that is garbage."""

    def __init__(self, channel: grpc.aio.Channel, peer: str) -> None:
        self._channel: Any = channel
        self._peer = peer

    async def watch(self) -> AsyncIterator[Facts]:
        call = self._channel.unary_stream(f"{_INFO}/WatchInstanceInfo")(b"", metadata=request_ids.metadata())
        try:
            with channels.explained(self._peer):
                async with asyncio.timeout(FIRST_REPORT_SECONDS) as first_report:
                    async for data in call:
                        first_report.reschedule(None)
                        yield self._facts(data)
        except TimeoutError:
            raise errors.DeadlineExceededError(f"No report came from {self._peer}.") from None
        finally:
            call.cancel()

    async def poll(self) -> Facts:
        info = await self._ask(
            f"{_INFO}/GetInstanceInfo", info_api.GetInstanceInfoRequest(), info_api.GetInstanceInfoResponse
        )
        try:
            health = await self._ask(
                "/gpufleet.shim.v1.HealthService/GetHealth", GetHealthRequest(), GetHealthResponse
            )
        except errors.GpufleetError:
            health = None
        if info is None:
            await self._check_is_a_live_shim()
        return Facts(_part(info, "info"), _part(health, "health"), _part(info, "usage"))

    async def ping(self, seconds: float) -> None:
        await self._ask(_HEALTH, HealthCheckRequest(), HealthCheckResponse, seconds)

    async def renew_certificate(self, certificate: str) -> None:
        method = "/gpufleet.shim.v1.CertificateService/RenewCertificate"
        request = RenewCertificateRequest(certificate=certificate)
        if await self._ask(method, request, RenewCertificateResponse) is None:
            raise errors.FailedPreconditionError(f"Upgrade {self._peer}: it cannot renew its certificate.")

    async def accept_changes(self, request_id: str) -> list[str]:
        request = info_api.AcceptChangesRequest(request_id=request_id)
        reply = await self._ask(
            f"{_INFO}/AcceptChanges", request, info_api.AcceptChangesResponse, FIRST_REPORT_SECONDS
        )
        if reply is None:
            raise errors.FailedPreconditionError(f"Upgrade {self._peer}: it is too old to accept changes.")
        return list(reply.accelerator_ids)

    async def readings(self) -> Readings:
        method = "/gpufleet.shim.v1.ReadingsService/GetReadings"
        reply = await self._ask(method, GetReadingsRequest(), GetReadingsResponse)
        return reply.readings if reply else Readings()

    async def call(
        self, method: str, request: Message, reply_type: type[_Reply], seconds: float | None = None
    ) -> _Reply:
        """A method of WorkloadService. A refusal keeps its status."""
        with self._workload_errors():
            call = self._channel.unary_unary(f"{_WORKLOAD}/{method}")
            data = await call(
                request.SerializeToString(), timeout=seconds or CALL_SECONDS, metadata=request_ids.metadata()
            )
        return self._decode(reply_type, data)

    async def stream(self, method: str, request: Message, reply_type: type[_Reply]) -> AsyncIterator[_Reply]:
        """A streaming method of WorkloadService."""
        call = self._channel.unary_stream(f"{_WORKLOAD}/{method}")(
            request.SerializeToString(), metadata=request_ids.metadata()
        )
        try:
            with self._workload_errors():
                async for data in call:
                    yield self._decode(reply_type, data)
        finally:
            call.cancel()

    def _facts(self, data: bytes) -> Facts:
        """Apart from `watch`, whose variables would keep every host's last report in memory."""
        reply = self._decode(info_api.WatchInstanceInfoResponse, data)
        return Facts(_part(reply, "info"), _part(reply, "health"), _part(reply, "usage"))

    @contextmanager
    def _workload_errors(self) -> Iterator[None]:
        try:
            with channels.explained(self._peer):
                yield
        except (errors.UnimplementedError, errors.PermissionDeniedError) as error:
            # To the inventory's caller, these would seem to be about the inventory.
            raise errors.FailedPreconditionError(str(error)) from None

    async def _check_is_a_live_shim(self) -> None:
        """UNIMPLEMENTED reads the same from an old shim as from the wrong port."""
        process = await self._ask(_HEALTH, HealthCheckRequest(), HealthCheckResponse)
        if process and process.status != HealthCheckResponse.SERVING:
            raise errors.UnavailableError(f"Cannot reach {self._peer}: it says that it is not serving.")
        listing = "/gpufleet.inventory.v1.InventoryService/ListInstances"
        if await self._ask(listing, ListInstancesRequest(page_size=1), ListInstancesResponse) is not None:
            raise errors.FailedPreconditionError("That address is an inventory. A shim's usual port is 7412.")

    async def _ask(
        self, method: str, request: Message, reply_type: type[_Reply], seconds: float | None = None
    ) -> _Reply | None:
        """None if the shim does not know the method."""
        call = self._channel.unary_unary(method)
        try:
            with channels.explained(self._peer):
                data = await call(
                    request.SerializeToString(),
                    timeout=seconds or CALL_SECONDS,
                    metadata=request_ids.metadata(),
                )
        except errors.UnimplementedError:
            return None
        except (errors.UnavailableError, errors.DeadlineExceededError):
            raise
        except errors.GpufleetError as error:
            # To the inventory's caller, a shim's refusal says nothing about its own request or token.
            raise errors.FailedPreconditionError(f"The answer of {self._peer} is an error: {error}") from None
        return self._decode(reply_type, data)

    def _decode(self, reply_type: type[_Reply], data: bytes) -> _Reply:
        try:
            return reply_type.FromString(data)
        except DecodeError:
            raise errors.GpufleetError(f"What {self._peer} sent cannot be read.") from None


def _part(reply: Any, name: str) -> Any:
    return getattr(reply, name) if reply is not None and reply.HasField(name) else None
