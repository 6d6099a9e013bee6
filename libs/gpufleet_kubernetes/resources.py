"""Recognizes the resource names under which device plugins advertise accelerators."""

import re

NEURON_DEVICES = ("aws.amazon.com/neuron", "aws.amazon.com/neurondevice")
NEURON_CORES = "aws.amazon.com/neuroncore"
HAMI_SHARES, VOLCANO_SHARES = "nvidia.com/vgpu", "volcano.sh/vgpu-number"
SHARES = (HAMI_SHARES, VOLCANO_SHARES)
# KubeVirt's plugin names a card as the PCI database does, and a vGPU by its type. Kata's says `pgpu`.
_FOR_VMS = re.compile(
    r"nvidia\.com/(?:pgpu|(?:GRID|NVIDIA)_.*-[0-9]+[ABCQ](?:ME)?"
    r"|[A-Z]{2}[0-9]{2,3}[A-Z]*_(?!(?i:.*(?:nvswitch|audio|usb))).+)"
)
_AMD_FOR_VMS = ("amd.com/gpu_vf", "amd.com/gpu_pf")
_UNREAD = re.compile(r"(?!nvidia\.com/).+/(?:[a-z]?gpu|[cq]?gpu-(?:number|count|mem|memory|core)|vcuda-core)")
# A vendor's domain has other resources too, such as network cards. Labels that name no vendor describe
# the first of these that a node has.
_NAMES = {
    "nvidia": re.compile(
        r"nvidia\.com/(?:gpu|mig-(?P<profile>[0-9].*?))(?:\.shared)?|"
        + "|".join([*map(re.escape, SHARES), _FOR_VMS.pattern])
    ),
    "amd": re.compile(r"amd\.com/(?:gpu(?:_[vp]f)?|(?P<profile>[a-z]px)_nps[0-9]+)"),
    "google": re.compile(r"google\.com/tpu"),
    "aws": re.compile(r"aws\.amazon\.com/neuron(?:device|core)?"),
    "intel": re.compile(r"habana\.ai/gaudi|gpu\.intel\.com/(?:i915|xe)"),
}
VENDORS = tuple(_NAMES)
USUAL = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "google": "google.com/tpu",
    "aws": NEURON_DEVICES[0],
    "intel": "habana.ai/gaudi",
}


def vendor_of(resource: str) -> str | None:
    """None if it is no accelerator."""
    return next((vendor for vendor, names in _NAMES.items() if names.fullmatch(resource)), None)


def is_for_vms(resource: str) -> bool:
    return resource in _AMD_FOR_VMS or bool(_FOR_VMS.fullmatch(resource))


def is_unread(resource: str) -> bool:
    """Whether it is another scheduler's name for GPUs, such as `aliyun.com/gpu-mem`."""
    return bool(_UNREAD.fullmatch(resource)) and not vendor_of(resource)


def profile_of(resource: str) -> str | None:
    """How the cards behind it are split, if its name says: `1g.10gb`, `cpx`."""
    matches = (names.fullmatch(resource) for names in _NAMES.values())
    return next((match.groupdict().get("profile") for match in matches if match), None)
