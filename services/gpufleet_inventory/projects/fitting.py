"""Whether one host can take some replicas of a project, as far as the inventory knows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.project_service_pb2 import Origin
from gpufleet_drivers import vendors
from gpufleet_inventory.projects.footprints import Footprint
from gpufleet_inventory.projects.grouping import Replica
from gpufleet_inventory.scheduling import placing
from gpufleet_offers.choosing import choose, spec_of
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError, quoted

CAPABILITY = "containers"


def require_engine(host: Instance) -> None:
    if host.simulated:
        raise FailedPreconditionError(f"{host.name} is simulated, and runs no containers.")
    placing.require(host, CAPABILITY)


def for_nvidia(request: GpuRequest) -> GpuRequest:
    return vendors.for_nvidia(request, spec_of(request).vendor)


@dataclass(frozen=True)
class Situation:
    project: Project
    # By instance name, as are the refusals.
    footprints: Mapping[str, Footprint]
    origin: Origin
    # The caller is on the inventory's machine, and so is every shim that is reached by its socket.
    is_origin_here: bool
    # Hosts whose shims have said no. They keep what they have, and get nothing new.
    refusals: Mapping[str, GpufleetError]

    def check(self, host: Instance, replicas: Sequence[Replica]) -> None:
        """Raises unless the host can have just these replicas of the project."""
        require_engine(host)
        for service in {replica.service.name: replica.service for replica in replicas}.values():
            self._check_allowed(host, service)
        present = self.footprints[host.name].replicas if host.name in self.footprints else set()
        if any(replica.key not in present for replica in replicas):
            self._check_open(host)
        self.accelerators(host, replicas)

    def accelerators(self, host: Instance, replicas: Sequence[Replica]) -> set[str]:
        """The ids that the replicas could have together. The shim makes the real choice."""
        containers = self.footprints[host.name].containers if host.name in self.footprints else []
        own = {each for container in containers for each in container.accelerator_ids}
        left_alone = [each for each in containers if each.service in self.project.disabled_services]
        requests = [claim.request for replica in replicas for claim in replica.service.gpus]
        kept = {each for container in left_alone for each in container.accelerator_ids}

        def ids(request: GpuRequest, taken: set[str]) -> set[str]:
            try:
                chosen = choose(host, request, own=own, taken=taken)
            except GpufleetError as error:
                # On a host with several vendors, only the shim knows whether it must choose among NVIDIA's.
                try:
                    chosen = choose(host, for_nvidia(request), own=own, taken=taken)
                except GpufleetError:
                    raise error from None
            return {each.id for each in chosen}

        named = [ids(request, set()) for request in _distinct(r for r in requests if r.accelerator_ids)]
        private: set[str] = set()
        for request in requests:
            if not (request.all or request.accelerator_ids):
                private |= ids(request, private.union(kept, *named))
        the_rest = [ids(request, private | kept) for request in _distinct(r for r in requests if r.all)]
        return private.union(*named, *the_rest)

    def _check_allowed(self, host: Instance, service: Service) -> None:
        if service.machines and not {host.name, host.id} & set(service.machines):
            raise FailedPreconditionError(f"{host.name} is not among the x-machines of {service.name}.")
        if service.relative_binds and not self._is_origin(host):
            raise FailedPreconditionError(
                f"{service.name} mounts {quoted(service.relative_binds[0])}, a path on "
                f"{self.origin.hostname or 'the machine that you are on'}, so it cannot run on {host.name}. "
                f"Copy the files to {host.name} and give their absolute path there, or use a named volume."
            )

    def _check_open(self, host: Instance) -> None:
        if host.name in self.refusals:
            raise self.refusals[host.name]
        if host.usage.HasField("cordon_reason"):
            why = f" ({host.usage.cordon_reason})" if host.usage.cordon_reason else ""
            raise FailedPreconditionError(f"{host.name} is cordoned{why}, and takes nothing new.")

    def _is_origin(self, host: Instance) -> bool:
        is_same_boot = bool(self.origin.boot_id) and host.info.boot_id == self.origin.boot_id
        return is_same_boot or (self.is_origin_here and host.address.startswith("unix:"))


def _distinct(requests: Iterable[GpuRequest]) -> Iterable[GpuRequest]:
    return {each.SerializeToString(): each for each in requests}.values()
