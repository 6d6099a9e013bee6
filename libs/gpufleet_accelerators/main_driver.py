"""Which of a host's drivers is its `gpu_driver`."""

from collections import Counter

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo


def main_driver(info: InstanceInfo) -> GpuDriver | None:
    """The driver of the vendor with the most accelerators. Integrated ones count only when alone."""
    devices = [
        accelerator
        for accelerator in info.accelerators
        if not accelerator.parent_id and not accelerator.unsupported
    ]
    candidates = (
        [device for device in devices if not device.integrated]
        or [device for device in devices if device.allocatable]
        or devices
    )
    counts = Counter(device.vendor for device in candidates) or Counter(
        driver.vendor for driver in info.drivers
    )
    vendor = min(counts, key=lambda vendor: (-counts[vendor], vendor), default=None)
    return next((driver for driver in info.drivers if driver.vendor == vendor), None)
