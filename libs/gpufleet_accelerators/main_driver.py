"""Which of a host's drivers is its `gpu_driver`."""

from collections import Counter

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo


def main_driver(info: InstanceInfo) -> GpuDriver | None:
    """The driver of the vendor with the most accelerators. Integrated ones count only when alone."""
    devices = [each for each in info.accelerators if not each.parent_id and not each.unsupported]
    candidates = (
        [each for each in devices if not each.integrated]
        or [each for each in devices if each.allocatable]
        or devices
    )
    counts = Counter(each.vendor for each in candidates) or Counter(each.vendor for each in info.drivers)
    vendor = min(counts, key=lambda vendor: (-counts[vendor], vendor), default=None)
    return next((driver for driver in info.drivers if driver.vendor == vendor), None)
