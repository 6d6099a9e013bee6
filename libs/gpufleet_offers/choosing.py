"""Selects the accelerators that a request gets on one instance.

The shim calls it to decide, and the inventory calls it to predict what the shim will decide.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet_offers import holders, matching, topology
from gpufleet_offers.capacity import group_size
from gpufleet_offers.devices import Device, Kind, devices
from gpufleet_offers.spec import GpuSpec, parse_gpu
from gpufleet_rpc import errors
from gpufleet_rpc.errors import quoted

MAX_IDS = 256
_MAX_REASONS = 4
_OWN, _PREFERRED, _OTHER = range(3)


def spec_of(request: GpuRequest) -> GpuSpec:
    """Parses a request's GPU spec. Raises if no host could ever satisfy the request."""
    if request.all and request.accelerator_ids:
        raise errors.InvalidArgumentError("Ask for all accelerators or for some by id, not both.")
    if len(request.accelerator_ids) > MAX_IDS:
        raise errors.InvalidArgumentError(f"A request names at most {MAX_IDS} accelerators.")
    spec = parse_gpu(request.spec) if request.spec else GpuSpec()
    if spec.count.high < 1:
        raise errors.InvalidArgumentError("Ask for at least one accelerator, or leave the request out.")
    return spec


def choose(
    instance: Instance,
    request: GpuRequest,
    *,
    own: Collection[str] = (),
    taken: Collection[str] = (),
    unread: Collection[str] = (),
    preferred: Collection[str] = (),
) -> list[Accelerator]:
    """Chooses the accelerators for a request, or raises an error that says why it does not fit.

    `own` count as idle and go first. `preferred` go next, if they are idle and fit. `taken` are never
    chosen, nor are `unread`, which may no longer be idle.
    """
    host, spec = _Host(instance, own, taken, unread, preferred), spec_of(request)
    if request.accelerator_ids:
        unheld = open_to_all(instance.info.accelerators, request)
        chosen = host.named([name for name in request.accelerator_ids if not named(unheld, name)], spec)
    else:
        chosen = host.all(spec) if request.all else host.some(spec)
    return [device.accelerator for device in chosen]


def check_idle(instance: Instance, accelerator_ids: Collection[str], unread: Collection[str]) -> None:
    _Host(instance, (), (), unread, ()).check_idle(accelerator_ids)


def named(accelerators: Iterable[Accelerator], name: str) -> list[Accelerator]:
    """The accelerators with this id, hardware id, index or device node.

    On a host with several vendors, an index can match more than one.
    """
    return [accelerator for accelerator in accelerators if name and name in _names(accelerator)]


def open_to_all(accelerators: Iterable[Accelerator], request: GpuRequest) -> list[Accelerator]:
    """The integrated GPUs that a request names only by device node, as for transcoding.

    They are never reserved, so any number of containers may use them.
    """
    nodes = set() if request.spec else set(request.accelerator_ids)
    return [
        accelerator
        for accelerator in accelerators
        if accelerator.integrated
        and not accelerator.allocatable
        and nodes.intersection(accelerator.device_nodes)
    ]


def one_named(accelerators: Iterable[Accelerator], name: str, host: str) -> Accelerator:
    found = named(accelerators, name)
    if not found:
        raise errors.NotFoundError(
            f"{host} has no accelerator {quoted(name)}. `gpufleet host show` lists them."
        )
    if len(found) > 1:
        raise errors.FailedPreconditionError(
            f"On {host}, {quoted(name)} could be of several vendors. Give its id."
        )
    return found[0]


def _names(accelerator: Accelerator) -> tuple[str, ...]:
    index, nodes = str(accelerator.index) if accelerator.HasField("index") else "", accelerator.device_nodes
    # Where the minor number is unknown, as under WSL2, the index is used instead.
    usual = f"/dev/nvidia{index}" if index and accelerator.vendor == "nvidia" and not nodes else ""
    return accelerator.id, accelerator.hardware_id, index, usual, *nodes


class _Host:
    """One instance's devices, seen from one request."""

    def __init__(
        self,
        instance: Instance,
        own: Collection[str],
        taken: Collection[str],
        unread: Collection[str],
        preferred: Collection[str],
    ) -> None:
        self._instance = instance
        self._name = instance.name or instance.info.hostname or "This host"
        self._own = own
        self._taken = taken
        self._unread = unread
        self._preferred = preferred
        self._devices = list(devices(instance))

    def named(self, names: Sequence[str], spec: GpuSpec) -> list[Device]:
        accelerators = self._instance.info.accelerators
        of_vendor = [accelerator for accelerator in accelerators if spec.vendor in ("", accelerator.vendor)]
        by_id = {device.accelerator.id: device for device in self._fitting(spec, by_id=True)}
        wanted: dict[str, Device] = {}
        for name in names:
            accelerator = one_named(of_vendor, name, self._name)
            if accelerator.id not in by_id:
                raise errors.FailedPreconditionError(
                    f"{accelerator.id} on {self._name} is of another kind, split, unsupported or a display's."
                )
            wanted[accelerator.id] = by_id[accelerator.id]
        return self._exactly(list(wanted.values()))

    def all(self, spec: GpuSpec) -> list[Device]:
        cordoned = {use.accelerator_id for use in self._instance.usage.accelerators if use.cordon_reason}
        fitting = self._fitting(spec)
        out_of_use = cordoned.difference(self._own).union(self._taken)
        usable = [
            device
            for device in fitting
            if device.accelerator.allocatable and device.accelerator.id not in out_of_use
        ]
        if not usable:
            raise self._shortage("any", fitting)
        [(vendor, _)] = Counter(device.kind.vendor for device in usable).most_common(1)
        return self._exactly([device for device in usable if device.kind.vendor == vendor], in_groups=False)

    def some(self, spec: GpuSpec) -> list[Device]:
        fitting = self._fitting(spec)
        by_kind: dict[Kind, list[Device]] = defaultdict(list)
        for device in fitting:
            by_kind[device.kind].append(device)
        options = []
        for kind, of_kind in by_kind.items():
            idle = sorted(filter(self._is_free, of_kind), key=self._precedence)
            if counts := matching.allowed_counts(spec.count, self._group_size(of_kind), len(idle)):
                # Prefer owned devices, then preferred ones, healthy ones, whole cards, and the least memory.
                (best_tier, _), (worst_tier, health) = map(self._precedence, (idle[0], idle[counts[0] - 1]))
                tiers = not self._owned(of_kind), worst_tier, best_tier
                rank = tiers, health, bool(kind.profile), kind.nominal_memory_gb
                options.append((rank, idle, counts[0]))
        if options:
            _, idle, count = min(options, key=lambda option: option[0])
            return self._exactly(self._closest(idle, count), in_groups=False)
        sizes = {self._group_size(of_kind) for of_kind in by_kind.values()}
        if sizes and not any(matching.allowed_counts(spec.count, size, MAX_IDS) for size in sizes):
            raise self._wrong_group(min(sizes))
        raise self._shortage(spec.count.in_words() + (" of one model" if len(by_kind) > 1 else ""), fitting)

    def check_idle(self, ids: Collection[str]) -> None:
        wanted = [device for device in self._devices if device.accelerator.id in ids]
        if len(wanted) < len(ids) or not all(map(self._is_free, wanted)):
            raise self._shortage(str(len(ids)), wanted)

    def _precedence(self, device: Device) -> tuple[int, int]:
        """The device's sort key: its tier, then its health rank. The lowest is chosen first."""
        if device.accelerator.id in self._own:
            return _OWN, 0
        return _PREFERRED if device.accelerator.id in self._preferred else _OTHER, device.health_rank

    def _closest(self, idle: list[Device], count: int) -> list[Device]:
        """The best-connected `count` devices. `idle` is sorted by precedence, and links only break ties."""
        last = self._precedence(idle[count - 1])
        pool = [device for device in idle if self._precedence(device) <= last]
        fixed = [number for number, device in enumerate(pool) if self._precedence(device) < last]
        matrix = topology.link_scores([device.accelerator.id for device in pool], self._instance.info.links)
        return sorted(
            (pool[number] for number in topology.best_connected(matrix, count, fixed)),
            key=self._devices.index,
        )

    def _exactly(self, wanted: list[Device], *, in_groups: bool = True) -> list[Device]:
        if not all(map(self._is_free, wanted)):
            raise self._shortage(str(len(wanted)), wanted)
        for kind, count in Counter(device.kind for device in wanted).items() if in_groups else ():
            size = self._group_size([device for device in self._devices if device.kind == kind])
            if count % size:
                raise self._wrong_group(size)
        # Devices that cannot be kept apart go together, whatever their models.
        tied = {device.kind.vendor for device in wanted if device.accelerator.whole_host_only}
        others = [device for device in self._devices if device.kind.vendor in tied and device not in wanted]
        if not all(map(self._is_free, others)):
            raise self._shortage("them all", wanted + others)
        return wanted + others

    def _fitting(self, spec: GpuSpec, *, by_id: bool = False) -> list[Device]:
        kinds = {
            kind
            for kind in {device.kind for device in self._devices}
            if not matching.kind_misses(spec, kind._replace(display_only=False) if by_id else kind)
        }
        return [device for device in self._devices if device.kind in kinds]

    def _group_size(self, of_kind: list[Device]) -> int:
        return group_size(self._instance, of_kind, self._devices)

    def _owned(self, among: list[Device]) -> list[Device]:
        return [device for device in among if device.accelerator.id in self._own] if self._own else []

    def _is_free(self, device: Device) -> bool:
        accelerator = device.accelerator
        is_own = accelerator.id in self._own and accelerator.allocatable
        is_idle = bool(device.free) and accelerator.id not in self._unread
        return (is_idle or is_own) and accelerator.id not in self._taken

    def _wrong_group(self, size: int) -> errors.GpufleetError:
        return errors.FailedPreconditionError(f"{self._name} hands out its accelerators in groups of {size}.")

    def _shortage(self, needed: str, among: list[Device]) -> errors.GpufleetError:
        if not among:
            return errors.ResourceExhaustedError(f"{self._name} has no supported accelerator of that kind.")
        reasons = Counter(self._reason(device) for device in among if not self._is_free(device))
        summary = [f"{count} {reason}" for reason, count in reasons.most_common(_MAX_REASONS)]
        summary += ["and more"] if len(reasons) > _MAX_REASONS else []
        return errors.ResourceExhaustedError(
            f"{self._name} has {len(among) - reasons.total()} idle of {len(among)}, and this needs {needed}"
            + (f": {', '.join(summary)}." if summary else ".")
        )

    def _reason(self, device: Device) -> str:
        usage, own_id = self._instance.usage, device.accelerator.id
        use = next((entry for entry in usage.accelerators if entry.accelerator_id == own_id), None)
        if not device.accelerator.allocatable:
            return "unhealthy"
        if own_id in self._taken:
            return "needed by the rest of the project"
        if use and use.holders:
            return f"held by {holders.describe(use.holders[0])}"
        if device.free:
            return "whose use cannot be read now (`gpufleet host show` says why)"
        return f"cordoned ({(use and use.cordon_reason) or usage.cordon_reason})"
