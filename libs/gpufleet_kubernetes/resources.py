"""The resource names under which device plugins advertise accelerators."""

import re

NEURON_DEVICES = ("aws.amazon.com/neuron", "aws.amazon.com/neurondevice")
NEURON_CORES = "aws.amazon.com/neuroncore"
# A vendor's domain has other resources too, such as network cards. Labels that name no vendor describe
# the first of these that a node has.
_NAMES = {
    "nvidia": re.compile(r"nvidia\.com/(?:gpu|mig-(?P<profile>[0-9].*?))(?:\.shared)?"),
    "amd": re.compile(r"amd\.com/(?:gpu|(?P<profile>[a-z]px)_nps[0-9]+)"),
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


def profile_of(resource: str) -> str | None:
    """How the cards behind it are split, if its name says: `1g.10gb`, `cpx`."""
    matches = (names.fullmatch(resource) for names in _NAMES.values())
    return next((match.groupdict().get("profile") for match in matches if match), None)
