"""Keeps an instance's last known facts as a baseline for events.

Events compare baselines, so a gap in a host's reports hides no change.
"""

import copy

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_PENDING, Instance


def filled_in(instance: Instance, earlier: Instance) -> Instance:
    """The instance itself, unless the earlier one knew something that it does not."""
    gaps = Instance()
    if earlier.HasField("info") and not instance.HasField("info"):
        gaps.MergeFrom(Instance(info=earlier.info, usage=earlier.usage))
    else:
        told = driver_versions(instance)
        for driver in earlier.info.drivers:
            if driver.version and driver.vendor not in told:
                gaps.info.drivers.append(driver)
    if earlier.health.status and not instance.health.status:
        gaps.health.CopyFrom(earlier.health)
    if instance.status == INSTANCE_STATUS_PENDING != earlier.status:
        gaps.status = earlier.status
    if not gaps.ListFields():
        return instance
    filled = copy.deepcopy(instance)
    filled.MergeFrom(gaps)
    return filled


def driver_versions(instance: Instance) -> dict[str, str]:
    return {driver.vendor: driver.version for driver in instance.info.drivers if driver.version}
