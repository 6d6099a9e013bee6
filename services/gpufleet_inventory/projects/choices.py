"""The hosts that are worth trying for each service, best first."""

import difflib
from collections.abc import Collection

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_drivers.versions import Version, numbers
from gpufleet_inventory.projects.fitting import CAPABILITY, for_nvidia
from gpufleet_inventory.projects.placement import Choices
from gpufleet_inventory.scheduling.placing import MAX_CANDIDATES, Placer
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc.errors import FailedPreconditionError, NotFoundError, quoted

_NO_RUNTIME = ("container_runtime_missing", "docker_unreachable")


async def choices_for(
    project: Project, cache: InstanceCache, placer: Placer, refusing: Collection[str] = ()
) -> dict[str, Choices]:
    tried = {_driver(cache.find(name)) for name in refusing if cache.is_taken(name)}
    claims = sum(len(service.gpus) * len(service.replicas) for service in project.services)
    plain = Choices(sorted(cache, key=_spares_accelerators))
    if not plain.hosts:
        raise FailedPreconditionError("The fleet has no hosts. Add one with `gpufleet host add`.")
    choices = {}
    for service in project.services:
        choices[service.name] = plain
        if service.gpus:
            request = service.gpus[0].request
            hosts = await _candidates(request, placer)
            if claims > 1 and len(hosts) == MAX_CANDIDATES:
                # The best fits for one container may all be too tight for several.
                hosts += plain.hosts
            if tried:
                hosts = sorted(
                    [*await _with_other_drivers(request, placer, tried), *hosts], key=_lacks_runtime
                )
            shortage = None if hosts else await placer.shortage(request, capability=CAPABILITY)
            choices[service.name] = Choices(hosts, shortage)
        if service.machines:
            choices[service.name] = _among_machines(service, choices[service.name], cache)
    return choices


async def _candidates(request: GpuRequest, placer: Placer) -> list[Instance]:
    hosts = await placer.candidates(request, capability=CAPABILITY)
    if len(hosts) == MAX_CANDIDATES and all(map(_lacks_runtime, hosts)):
        hosts = (
            await placer.candidates(
                request, capability=CAPABILITY, only=lambda host: not _lacks_runtime(host)
            )
            or hosts
        )
    if not hosts and for_nvidia(request) != request:
        # A host's other GPUs may be busy, which is nothing to a service that needs CUDA.
        hosts = await placer.candidates(for_nvidia(request), capability=CAPABILITY)
    return sorted(hosts, key=_lacks_runtime)


async def _with_other_drivers(request: GpuRequest, placer: Placer, tried: set[Version]) -> list[Instance]:
    """Newest first. An image that one host's driver is too old for would be refused by all its like."""
    hosts = await placer.candidates(
        request, capability=CAPABILITY, only=lambda host: _driver(host) not in tried
    )
    return sorted(hosts, key=_driver, reverse=True)


def _driver(host: Instance) -> Version:
    return numbers(host.gpu_driver.version)


def _lacks_runtime(host: Instance) -> bool:
    return host.simulated or any(each.code in _NO_RUNTIME for each in host.info.problems)


def _spares_accelerators(host: Instance) -> tuple[bool, int, int, str]:
    is_unlikely = _lacks_runtime(host) or CAPABILITY not in host.info.capabilities
    return is_unlikely, bool(host.info.accelerators), len(host.usage.containers), host.name


def _among_machines(service: Service, anywhere: Choices, cache: InstanceCache) -> Choices:
    rank = {host.id: number for number, host in reversed(list(enumerate(anywhere.hosts)))}
    named = [_machine(name, cache) for name in service.machines]
    return Choices(sorted(named, key=lambda host: rank.get(host.id, len(anywhere.hosts))))


def _machine(name: str, cache: InstanceCache) -> Instance:
    if cache.is_taken(name):
        return cache.find(name)
    close = difflib.get_close_matches(name[:256], [host.name for host in cache], n=1)
    advice = f"Did you mean {close[0]}?" if close else "`gpufleet fleet` lists them."
    raise NotFoundError(f"There is no machine named {quoted(name)}. {advice}")
