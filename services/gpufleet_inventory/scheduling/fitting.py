"""Finds the hosts that could ever run a job."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator

from gpufleet.inventory.v1.queue_pb2 import Needs
from gpufleet_inventory.hosts.capabilities import PODS
from gpufleet_inventory.scheduling import clusters
from gpufleet_inventory.scheduling.loads import Load, LoadIndex, Profile, counted_cpus
from gpufleet_offers import choosing, matching
from gpufleet_offers.devices import Kind, devices

# How many accelerators a job would take, of each kind that would do. None is the kind of a job without any.
Counts = dict[Kind | None, int]


class Fit:
    """The hosts that suit some needs, whether or not they are idle, well or online."""

    def __init__(
        self,
        index: LoadIndex,
        needs: Needs,
        pod_fleets: Collection[str],
        *,
        max_gpus: int | None = None,
        refusing: Collection[str] = (),
    ) -> None:
        self.needs, self.has_gpus = needs, needs.HasField("gpu")
        self.spec = choosing.spec_of(needs.gpu)
        self.cpus = counted_cpus(needs.cpus, has_gpus=self.has_gpus)
        self._pod_fleets, self._max_gpus, self._refusing = pod_fleets, max_gpus, refusing
        self._by_profile = index.by_profile
        if needs.instance_ids:
            self._by_profile = {}
            for load in filter(None, map(index.by_id.get, needs.instance_ids)):
                self._by_profile.setdefault(load.profile, {})[load.host.id] = load
        suited = {profile: counts for profile in self._by_profile if (counts := self._counts(profile))}
        usual = {profile: counts for profile, counts in suited.items() if not self._is_last_resort(profile)}
        self._suited = usual or suited

    def __iter__(self) -> Iterator[tuple[Load, Counts]]:
        for profile, counts in self._suited.items():
            for load in self._by_profile[profile].values():
                if not self._refusing or load.site not in self._refusing:
                    yield load, counts

    def __contains__(self, load: Load) -> bool:
        is_suited = load.profile in self._suited and load.host.id in self._by_profile[load.profile]
        return is_suited and load.site not in self._refusing

    @property
    def has_pods(self) -> bool:
        return any(PODS in profile.capabilities for profile in self._suited)

    @property
    def least_gpu_count(self) -> int:
        """On all of its nodes together."""
        counts = itertools.chain.from_iterable(counts.values() for counts in self._suited.values())
        return min(counts, default=0) * self.needs.nodes

    def like_host_count(self) -> int:
        """The most hosts that could run it together, counted no further than it needs."""
        like = Counter[tuple[Kind | None, int]]()
        for _, counts in self:
            like.update(counts.items())
            if max(like.values()) >= self.needs.nodes:
                break
        return max(like.values(), default=0)

    def is_possible(self) -> bool:
        return self.like_host_count() >= self.needs.nodes

    def can_run_its_work(self, profile: Profile) -> bool:
        if PODS in profile.capabilities:
            return self.needs.fits_a_pod and profile.fleet in self._pod_fleets
        return self.needs.capability in profile.capabilities

    def gpu_counts(self, profile: Profile) -> Counts:
        if not self.has_gpus:
            return {None: 0}
        request, counts = self.needs.gpu, Counts()
        for kind, present, group in profile.kinds:
            if request.accelerator_ids:
                # The hosts that have them were found when it was submitted.
                return {None: len(request.accelerator_ids)}
            if not matching.kind_misses(self.spec, kind):
                allowed = (
                    [present] if request.all else matching.allowed_counts(self.spec.count, group, present)
                )
                if allowed:
                    counts[kind] = allowed[0]
        return counts

    def why_no_pod_on(self, load: Load, kind: Kind | None, count: int) -> str:
        """Empty for a host with a shim, and for a node of which a pod can ask so many of that kind."""
        if PODS not in load.profile.capabilities:
            return ""
        ids = [device.accelerator.id for device in devices(load.host) if device.kind == kind]
        return clusters.why_not_on(load.host, ids[:count])

    def _counts(self, profile: Profile) -> Counts:
        needs = self.needs
        if needs.fleet not in ("", profile.fleet) or not self.can_run_its_work(profile):
            return {}
        if needs.cpus > profile.cpus or needs.memory_mib > profile.memory_mib:
            return {}
        return {
            kind: count
            for kind, count in self.gpu_counts(profile).items()
            if (self._max_gpus is None or count * needs.nodes <= self._max_gpus)
            and not all(self.why_no_pod_on(load, kind, count) for load in self._by_profile[profile].values())
        }

    def _is_last_resort(self, profile: Profile) -> bool:
        """Real work must not spill over to simulated GPUs, nor a job without GPUs to a cluster."""
        return profile.simulated or (PODS in profile.capabilities and not self.has_gpus)
