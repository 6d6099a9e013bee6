"""What every call about a project works with."""

from collections.abc import Callable
from dataclasses import dataclass

from gpufleet.common.v1.project_pb2 import Progress
from gpufleet.inventory.v1.project_service_pb2 import Plan
from gpufleet_inventory.projects.anchors import Anchors
from gpufleet_inventory.projects.locks import ProjectLocks
from gpufleet_inventory.scheduling.assignments import Assignments
from gpufleet_inventory.scheduling.dispatcher import Dispatcher
from gpufleet_inventory.scheduling.footprints import Footprint
from gpufleet_inventory.scheduling.shim_calls import ShimCalls
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc.progress import ProgressStream

# What a change to a project tells its caller.
Updates = ProgressStream[Plan | Progress]
# A mistyped image is refused by every host, each after a pull.
MAX_REFUSALS = 8


@dataclass(frozen=True)
class Context:
    """The parts of the inventory that the calls about projects use."""

    cache: InstanceCache
    dispatcher: Dispatcher
    assignments: Assignments
    calls: ShimCalls
    # By project, and then by instance name.
    footprints: Callable[[str], dict[str, Footprint]]
    anchors: Anchors
    locks: ProjectLocks
