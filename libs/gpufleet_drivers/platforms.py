"""Extracts a host's platforms: the pairs of GPU model and driver that decide what it can run."""

import re
from typing import NamedTuple

from gpufleet.common.v1.accelerator_pb2 import Accelerator, GpuDriver
from gpufleet.common.v1.instance_info_pb2 import InstanceInfo
from gpufleet_drivers import tables
from gpufleet_drivers.versions import Version, cuda_text, numbers

NVIDIA = "nvidia"
# Hosts do not report NVML's brand, so it is told from the product. Some cards changed brand between drivers.
_BRANDS = (
    (r"GRID|-[0-9]+[ABCQ]$", {"grid", "vapps", "vpc", "vcs", "vws", "cloudgaming", "tesla"}),
    (r"TITAN", {"titan", "titanrtx"}),
    (r"GEFORCE|GTX|RTX.?[0-9]0[5-9]0", {"geforce", "geforcertx"}),
    (r"QUADRO", {"quadro", "quadrortx"}),
    (r"RTX.*SERVER", {"nvidiartx", "nvidia", "tesla"}),
    (r"RTX|\bT[0-9]{3,4}\b", {"nvidiartx"}),
    (r".", {"nvidia", "tesla"}),
)


class Platform(NamedTuple):
    """A GPU model with its driver.

    It names no host, so identical hosts are checked once. An empty field is unknown.
    """

    vendor: str = ""
    model: str = ""
    product: str = ""
    capability: str = ""
    driver: str = ""
    # The highest version of CUDA, as the driver itself says.
    reported_cuda: str = ""
    wsl: bool = False

    @property
    def is_jetson(self) -> bool:
        return bool(re.search(r"(?i)\b(Orin|Thor|Xavier|nvgpu)\b", self.product or self.model))

    @property
    def linux_driver(self) -> Version:
        """Empty unless it is numbered as in the tables, which Windows' and a Jetson's are not."""
        return () if self.wsl or self.is_jetson else numbers(self.driver)

    @property
    def cuda(self) -> Version:
        """The highest version that it is known to support."""
        driver, claimed = self.linux_driver, numbers(self.reported_cuda)
        return tables.highest_cuda(driver, claimed) if driver else claimed

    @property
    def architecture(self) -> tables.Architecture | None:
        return tables.architecture(self.capability, self.model)

    @property
    def brands(self) -> set[str]:
        product = (self.product or self.model).upper()
        return next((brands for pattern, brands in _BRANDS if re.search(pattern, product)), set())

    @property
    def driver_in_words(self) -> str:
        driver = f"driver {self.driver}" if self.driver else "the driver"
        return f"{driver} supports CUDA {cuda_text(self.cuda)}" if self.cuda else f"it has {driver}"

    def upgrade_to(self, linux_driver: str) -> str:
        """What to install here for that driver. Empty if it would not drive the card."""
        branch, architecture = numbers(linux_driver)[0], self.architecture
        if self.is_jetson or (architecture and branch > (architecture.last_branch or branch)):
            return ""
        return str(branch) if self.wsl else linux_driver


def platform_of(card: Accelerator, info: InstanceInfo) -> Platform:
    driver = next((driver for driver in info.drivers if driver.vendor == card.vendor), GpuDriver())
    return Platform(
        card.vendor,
        card.name,
        card.product,
        card.compute_capability,
        driver.version,
        driver.cuda_version,
        info.wsl,
    )


def cards(info: InstanceInfo) -> list[Accelerator]:
    """Each card once, however it is split, without a display's integrated GPU."""
    for_work = [gpu for gpu in info.accelerators if gpu.allocatable or not gpu.integrated]
    whole = [gpu for gpu in for_work if not (gpu.parent_id or (gpu.profile and gpu.vendor == NVIDIA))]
    return list({(gpu.profile and gpu.pci_address) or gpu.id: gpu for gpu in whole or for_work}.values())
