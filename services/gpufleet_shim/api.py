"""The shim's gRPC services. They only read what the monitor has cached."""

from collections.abc import AsyncIterator

from google.protobuf.descriptor import ServiceDescriptor

from gpufleet.shim.v1 import health_service_pb2, instance_info_service_pb2
from gpufleet.shim.v1.instance_info_service_pb2 import AcceptChangesRequest, AcceptChangesResponse
from gpufleet_rpc import request_ids
from gpufleet_rpc.errors import PermissionDeniedError
from gpufleet_rpc.handlers import Call
from gpufleet_shim.monitor import Monitor

CAPABILITIES = ("accept_changes", "get_health", "watch_instance_info")


def services(monitor: Monitor) -> dict[ServiceDescriptor, object]:
    return {
        instance_info_service_pb2.DESCRIPTOR.services_by_name["InstanceInfoService"]: InstanceInfo(monitor),
        health_service_pb2.DESCRIPTOR.services_by_name["HealthService"]: Health(monitor),
    }


def guard(call: Call) -> None:
    if call.is_write and not call.context.peer().startswith("unix:"):
        raise PermissionDeniedError(
            "Over plain TCP a shim only reports facts. Run the command on that host, without a host's name."
        )


class InstanceInfo:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    async def GetInstanceInfo(self, _request: object) -> bytes:
        return (await self._monitor.replies()).info

    async def WatchInstanceInfo(self, _request: object) -> AsyncIterator[bytes]:
        sent = None
        while True:
            latest = (await self._monitor.replies()).watch
            if latest is sent:
                await self._monitor.changed.wait()
            else:
                yield (sent := latest)

    async def AcceptChanges(self, request: AcceptChangesRequest) -> AcceptChangesResponse:
        request_ids.check(request.request_id)
        return AcceptChangesResponse(accelerator_ids=await self._monitor.accept_changes(request.request_id))


class Health:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    async def GetHealth(self, _request: object) -> bytes:
        return (await self._monitor.replies()).health
