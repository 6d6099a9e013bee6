"""Implements DriverService, which lists drivers and checks CUDA versions and images against them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date

from gpufleet.inventory.v1 import driver_service_pb2 as api
from gpufleet_drivers import cuda, requirements
from gpufleet_drivers.cuda import Fit, Verdict
from gpufleet_drivers.platforms import NVIDIA, Platform
from gpufleet_drivers.versions import parse_cuda
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.drivers.census import REBOOT_CODE, Census, Host
from gpufleet_inventory.drivers.drift import Drift
from gpufleet_inventory.drivers.images import ImageSearch
from gpufleet_inventory.hosts.dialing import Dialer
from gpufleet_inventory.store.instance_cache import InstanceCache
from gpufleet_rpc import paging
from gpufleet_rpc.handlers import Reply

DEFAULT_SAMPLE_SIZE = 20
MAX_SAMPLE_SIZE = 10_000

_Judge = Callable[[Platform], Verdict]


class Drivers:
    """The gRPC servicer of DriverService."""

    def __init__(self, cache: InstanceCache, dialer: Dialer) -> None:
        self._cache = cache
        self._dialer = dialer
        self._census = Census(cache)

    async def ListDrivers(self, request: api.ListDriversRequest, _principal: Principal) -> Reply:
        drift = Drift(await self._census.hosts(request.fleet))
        keys, token = paging.page(drift.by_position(), request)
        groups = (drift.group(key, _sample_size(request.sample_size), date.today()) for key in keys)
        return api.ListDriversResponse(groups=groups, next_page_token=token)

    async def CheckCuda(self, request: api.CheckCudaRequest, _principal: Principal) -> Reply:
        version = parse_cuda(request.cuda)
        hosts = await self._census.hosts(request.fleet)
        groups = _sort(hosts, lambda platform: cuda.judge(platform, version), request.sample_size)
        return api.CheckCudaResponse(groups=groups)

    async def CheckImage(self, request: api.CheckImageRequest, _principal: Principal) -> Reply:
        hosts = await self._census.hosts(request.fleet)
        instance, required = await ImageSearch(self._cache, self._dialer, request).read()
        groups = _sort(hosts, lambda platform: requirements.judge(platform, required), request.sample_size)
        return api.CheckImageResponse(groups=groups, instance=instance, requirements=required)


def _sample_size(asked: int) -> int:
    return min(asked or DEFAULT_SAMPLE_SIZE, MAX_SAMPLE_SIZE)


def _sort(hosts: Iterable[Host], judge: _Judge, sample_size: int) -> list[api.FitGroup]:
    judge = functools.cache(judge)
    names: dict[tuple[Verdict, str, str], list[str]] = defaultdict(list)
    for host in hosts:
        verdict, platform = _best(host, judge)
        names[verdict, platform.driver, platform.model].append(host.name)
    groups = (
        api.FitGroup(
            fit=api.Fit.Value(f"FIT_{verdict.fit.name}"),
            reason=verdict.reason,
            least_driver=verdict.least_driver or None,
            version=version or None,
            model=model or None,
            host_count=len(hosts),
            hosts=hosts[: _sample_size(sample_size)],
        )
        for (verdict, version, model), hosts in names.items()
    )
    return sorted(groups, key=lambda group: (group.fit, -group.host_count))


def _best(host: Host, judge: _Judge) -> tuple[Verdict, Platform]:
    judged = [(judge(platform), platform) for platform in host.platforms if platform.vendor == NVIDIA]
    if not judged:
        verdict = Verdict(Fit.UNKNOWN, "its GPUs are unknown") if host.is_unsure else judge(Platform())
        return verdict, Platform()
    verdict, platform = min(judged)
    if any(trouble.code == REBOOT_CODE for trouble in host.troubles):
        verdict = Verdict(Fit.CANNOT, "it needs a reboot to finish a driver upgrade")
    elif host.lacks_nvidia_driver:
        verdict = Verdict(Fit.CANNOT, "NVIDIA's driver is not loaded")
    return verdict, platform
