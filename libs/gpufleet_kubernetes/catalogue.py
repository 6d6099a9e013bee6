"""Looks up an accelerator model's nominal memory, which node labels often omit."""

import re

from gpufleet_accelerators import neuron, sizes, tpu
from gpufleet_accelerators.amd import models as amd_models
from gpufleet_accelerators.intel import gaudi

# These models are sold in two sizes, and GKE has one of each under this name.
GKE_SIZES_GB = {"nvidia-tesla-a100": 40, "nvidia-tesla-v100": 16, "nvidia-tesla-p100": 16}
_OTHER_SIZES_GB = {
    "amd": amd_models.SIZES_GB,
    "aws": neuron.SIZES_GB,
    "google": tpu.SIZES_GB,
    "intel": gaudi.SIZES_GB,
}


def model_gb(vendor: str, name: str | None) -> int | None:
    """None unless the model is sold in one size."""
    return sizes.nominal_gb(None, name) if vendor == "nvidia" else _OTHER_SIZES_GB[vendor].get(name or "")


def is_plausible(memory_mib: int, product: str | None, name: str | None) -> bool:
    """Whether an NVIDIA card can have this memory. HAMi and Volcano can be set to scale their figure."""
    sold_gb = gb_in_name(product or "") or model_gb("nvidia", name)
    return memory_mib > 0 and sold_gb in (None, sizes.nominal_gb(memory_mib, name))


def gb_in_name(name: str) -> int | None:
    """As in `nvidia-a100-80gb` or `1g.10gb`. A GH200's name has the memory of its CPU."""
    size = re.search(r"(?i)(?<![a-z0-9])([1-9][0-9]{0,2})gb(?![a-z0-9])", name)
    return int(size[1]) if size and "GH200" not in name.upper() else None


def vgpu_gb(product: str) -> int | None:
    """A vGPU's profile ends its name, and tells its size: `NVIDIA-A10-24Q`."""
    profile = re.search(r"[0-9][A-Za-z]*-([1-9][0-9]{0,2})[ABCQ](?:ME)?$", product)
    return int(profile[1]) if profile else None
