"""Allocation ids, which start with a digest of their request.

Hosts report the ids that they hold. So a repeated request finds its allocation even when the inventory has
no record of it, as after a restore.
"""

import hashlib
import os

from gpufleet.inventory.v1.allocation_service_pb2 import AllocateRequest


def prefix(request: AllocateRequest) -> str:
    return f"alloc-{hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()[:11]}"


def new(request: AllocateRequest) -> str:
    """It ends at random, as a shim that has refused an id goes on refusing it."""
    return prefix(request) + os.urandom(3).hex()[:5]
