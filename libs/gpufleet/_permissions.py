"""Reads the permission that a method declares in its proto."""

import functools

from google.protobuf.descriptor import MethodDescriptor

from gpufleet.common.v1 import permission_pb2
from gpufleet.common.v1.permission_pb2 import PERMISSION_READ, Permission
from gpufleet_rpc.errors import PermissionDeniedError


@functools.cache
def needed_for(method: MethodDescriptor | None) -> Permission.ValueType:
    """Raises for a method that declares none. None stands for gRPC's health checks and reflection."""
    if method is None:
        return PERMISSION_READ
    declared: Permission.ValueType = method.GetOptions().Extensions[permission_pb2.permission]
    if not declared:
        raise PermissionDeniedError(f"{method.name} declares no permission, so nobody may call it.")
    return declared
