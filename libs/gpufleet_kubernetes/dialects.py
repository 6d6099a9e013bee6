"""Reads accelerator descriptions from node labels, in each labeller's format."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpufleet.common.v1.accelerator_pb2 import GpuDriver
from gpufleet_accelerators import values
from gpufleet_accelerators.amd import models as amd_models
from gpufleet_accelerators.names import short_name
from gpufleet_accelerators.sizes import nominal_gb
from gpufleet_kubernetes import catalogue

Labels = Mapping[str, str]

_GKE = "cloud.google.com/gke-"
_KARPENTERS = (
    "karpenter.k8s.aws/instance-gpu-",
    "karpenter.k8s.aws/instance-accelerator-",
    "eks.amazonaws.com/instance-gpu-",
    "eks.amazonaws.com/instance-accelerator-",
    "karpenter.azure.com/sku-gpu-",
)
_NAME_ONLY = ("skypilot.co/accelerator", "k8s.amazonaws.com/accelerator")
# Of the labels that are read below, those that tell the model, its size, and how it is shared or split.
_MODEL_LABELS = {
    "nvidia": rf"nvidia\.com/gpu\.product|gpu\.nvidia\.com/(class|model)|{re.escape(_GKE)}accelerator",
    "amd": r"(beta\.)?amd\.com/gpu\.(product-name|device-id)(\..+)?",
    "google": rf"{re.escape(_GKE)}tpu-accelerator",
    "aws": r"node\.kubernetes\.io/instance-type",
    "intel": r"gpu\.intel\.com/product",
}
_SIZE_LABELS = (
    *("nvidia.com/gpu.memory", "gpu.nvidia.com/vram", "amd.com/gpu.vram", f"{_GKE}tpu-topology"),
    *(f"{prefix}memory" for prefix in _KARPENTERS),
)
_SHARING_LABELS = {
    "nvidia": ("nvidia.com/gpu.replicas", f"{_GKE}gpu-sharing-strategy", f"{_GKE}gpu-partition-size"),
    "amd": ("amd.com/gpu.compute-memory-partition", "amd.com/compute-memory-partition"),
}


@dataclass(frozen=True)
class Description:
    """A group of identical devices, as node labels describe it. A field that the labels omit is None."""

    product: str | None = None
    name: str | None = None
    memory_mib: int | None = None
    # The size that the labels imply where they give no figure.
    implied_gb: int | None = None
    count: int | None = None
    replicas: int | None = None
    # `time-slicing`, `mps` or `none`.
    strategy: str | None = None
    # Set if the devices are MIG slices or partitions. The other fields are then those of one part.
    profile: str | None = None
    pci_id: str | None = None
    compute_capability: str | None = None
    virtual: bool | None = None

    def filled_from(self, other: "Description") -> "Description":
        if self.profile != other.profile:
            # One speaks of cards and the other of their parts, so their figures do not mix.
            whole, part = (other, self) if self.profile else (self, other)
            self, other = part, replace(whole, memory_mib=None, implied_gb=None, count=None)
        return replace(other, **{key: value for key, value in vars(self).items() if value is not None})


def describe(labels: Labels, vendor: str, *, is_main: bool) -> list[Description]:
    """One for each model, or an empty one. Labels that name no vendor describe the node's main vendor."""
    found = list(_OWN[vendor](labels))
    if vendor == "amd" and len(found) > 1:
        return found
    found += _karpenter(labels, vendor, is_main)
    found += (Description(*_named(labels.get(key), vendor)) for key in _NAME_ONLY if is_main)
    merged = Description()
    for model in found:
        merged = merged.filled_from(model)
    return [merged]


def kind_labels(labels: Labels, vendor: str) -> dict[str, str | None]:
    """The labels that nodes with the same kind of accelerator have, and as None those that they lack.

    Empty if no label tells the model.
    """
    general = (*(f"{prefix}name" for prefix in _KARPENTERS), *_NAME_ONLY)
    models = [key for key in labels if re.fullmatch(_MODEL_LABELS[vendor], key)]
    if not (models := models or [key for key in general if key in labels]):
        return {}
    sizes = [key for key in _SIZE_LABELS if key in labels]
    return {key: labels.get(key) for key in (*models, *sizes, *_SHARING_LABELS.get(vendor, ()))}


def describe_slices(labels: Labels, profile: str) -> Description:
    return replace(_gfd(labels, f"mig-{profile}"), profile=profile)


def described(product: str | None, vendor: str) -> Description:
    """A device of which only the product's name is told."""
    return Description(*_named(product, vendor), virtual=catalogue.vgpu_gb(product or "") is not None or None)


def describe_passed_through(name: str) -> Description:
    """From a vGPU's type, or from the PCI database's name, which starts with the chip: `GA102GL_A10`."""
    product = re.sub(r"^[A-Z]{2}[0-9]{2,3}[A-Z]*[_ ]", "", name).replace("_", " ").strip("[]")
    return Description() if name == "pgpu" else described(product, "nvidia")


def is_for_vms(labels: Labels, vendor: str) -> bool:
    """Whether the vendor's operator sets the node up for virtual machines, by its own label or by default."""
    if vendor != "nvidia":
        return vendor == "amd" and labels.get("amd.com/gpu.mode", "").endswith("-passthrough")
    return labels.get("nvidia.com/gpu.workload.config", "").startswith("vm-") or any(
        labels.get(f"nvidia.com/gpu.deploy.{part}") == "true" for part in ("vfio-manager", "vgpu-manager")
    )


def driver(labels: Labels, vendor: str) -> GpuDriver | None:
    version = cuda = None
    if vendor == "nvidia":
        version, cuda = (_gfd_version(labels, f"nvidia.com/cuda.{kind}") for kind in ("driver", "runtime"))
    elif vendor == "amd":
        version = next(iter(_amd_values(labels, "driver-version")), None)
    return GpuDriver(vendor=vendor, version=version, cuda_version=cuda) if version or cuda else None


def _nvidia(labels: Labels) -> Iterator[Description]:
    yield _gfd(labels, "gpu")
    coreweave = _cloud_name(labels.get("gpu.nvidia.com/class") or labels.get("gpu.nvidia.com/model"))
    # CoreWeave's `vram` is MiB in thousands: 81 for an H100.
    vram = _positive(labels.get("gpu.nvidia.com/vram"), bits=16)
    yield replace(
        coreweave,
        count=_positive(labels.get("gpu.nvidia.com/count")),
        implied_gb=nominal_gb(vram * 1000, coreweave.name) if vram else None,
    )
    gke = _cloud_name(labels.get(f"{_GKE}accelerator"))
    profile = labels.get(f"{_GKE}gpu-partition-size")
    yield replace(
        gke,
        memory_mib=None if profile else gke.memory_mib,
        implied_gb=catalogue.GKE_SIZES_GB.get(gke.product or ""),
        replicas=_positive(labels.get(f"{_GKE}max-shared-clients-per-gpu")),
        strategy=labels.get(f"{_GKE}gpu-sharing-strategy", "").replace("sharing", "slicing") or None,
        profile=profile,
    )


def _gfd(labels: Labels, resource: str) -> Description:
    """NVIDIA's GPU Feature Discovery."""

    def label(key: str) -> str:
        return labels.get(f"nvidia.com/{resource}.{key}", "")

    product = label("product").removesuffix("-SHARED")
    card, _, profile = product.partition("-MIG-")
    capability = f"{label('compute.major')}.{label('compute.minor')}"
    is_virtual = labels.get("nvidia.com/vgpu.present") == "true" or catalogue.vgpu_gb(card) is not None
    return Description(
        *_named(card, "nvidia"),
        memory_mib=_positive(label("memory")),
        count=_positive(label("count")),
        replicas=_positive(label("replicas")),
        strategy=label("sharing-strategy") or ("time-slicing" if product != label("product") else None),
        profile=profile if profile[:1].isdigit() else None,
        compute_capability=capability if re.fullmatch(r"[0-9]+\.[0-9]+", capability) else None,
        virtual=is_virtual or None,
    )


def _gfd_version(labels: Labels, prefix: str) -> str | None:
    spellings = (
        [f"{prefix}-version.full"],
        [f"{prefix}-version.{part}" for part in ("major", "minor", "revision")],
        [f"{prefix}.{part}" for part in ("major", "minor", "rev")],
    )
    versions = (".".join(labels.get(key, "") for key in keys).rstrip(".") for keys in spellings)
    return next((version for version in versions if re.fullmatch(r"[0-9]+(\.[0-9]+)+", version)), None)


def _cloud_name(product: str | None) -> Description:
    size_gb = catalogue.gb_in_name(product or "")
    return Description(*_named(product, "nvidia"), memory_mib=size_gb and size_gb << 10)


def _amd(labels: Labels) -> Iterator[Description]:
    """The labeller counts each kind of value apart, so on a mixed node only equal counts pair them."""
    products, devices, sizes = (_amd_values(labels, kind) for kind in ("product-name", "device-id", "vram"))
    models = max(products, devices, key=len)
    partitioning = _amd_values(labels, "compute-memory-partition") or [
        labels.get("amd.com/compute-memory-partition", "")
    ]
    mode = next(iter(partitioning)).partition("_")[0].upper() if len(partitioning) == 1 else ""
    profile = None if mode in ("", "SPX") else mode

    def paired(choices: dict[str, int | None], model: str) -> str | None:
        if choices is models:
            return model or None
        alike = [
            choice for choice, count in choices.items() if len(choices) == 1 or count == models.get(model)
        ]
        return alike[0] if len(alike) == 1 else None

    for model in models or [""]:
        product, device = paired(products, model), values.number(paired(devices, model), 16, bits=16)
        vram = paired(sizes, model)
        yield Description(
            product=product,
            name=amd_models.likely_name(device, product or ""),
            memory_mib=values.mebibytes(f"{vram}B") if vram and vram.endswith("G") else None,
            count=None if profile else models.get(model),
            replicas=1,
            profile=profile,
            pci_id=f"{amd_models.VENDOR:04x}:{device:04x}" if device else None,
            virtual=device in amd_models.VIRTUAL_FUNCTIONS or None,
        )


def _amd_values(labels: Labels, kind: str) -> dict[str, int | None]:
    """Each value, with how many devices have it where that is told: `KEY=VALUE` or `KEY.VALUE=COUNT`."""
    keys = (f"amd.com/gpu.{kind}", f"beta.amd.com/gpu.{kind}")
    counted = {
        label.removeprefix(f"{key}."): _positive(labels[label])
        for key in keys
        for label in sorted(labels)
        if label.startswith(f"{key}.")
    }
    plain = next((labels[key] for key in keys if key in labels), None)
    return {plain: counted.get(plain)} if plain and len(counted) < 2 else counted


def _google(labels: Labels) -> Iterator[Description]:
    if product := labels.get(f"{_GKE}tpu-accelerator"):
        yield Description(*_named(product, "google"), count=_positive(labels.get(f"{_GKE}accelerator-count")))


def _aws(labels: Labels) -> Iterator[Description]:
    family = labels.get("node.kubernetes.io/instance-type", "").partition(".")[0]
    if re.match(r"(inf|trn)[0-9]", family):
        yield Description(name=short_name(family, "aws"))


def _intel(labels: Labels) -> Iterator[Description]:
    yield Description(
        *_named(labels.get("gpu.intel.com/product"), "intel"),
        count=_positive(labels.get("gpu.intel.com/device.count")),
    )


def _karpenter(labels: Labels, vendor: str, is_main: bool) -> Iterator[Description]:
    for prefix in _KARPENTERS:
        maker = labels.get(f"{prefix}manufacturer", "").lower().replace("habana", "intel")
        if maker == vendor or (is_main and not maker):
            yield Description(
                *_named(labels.get(f"{prefix}name"), vendor),
                memory_mib=_positive(labels.get(f"{prefix}memory")),
                count=_positive(labels.get(f"{prefix}count")),
            )


def _named(product: str | None, vendor: str) -> tuple[str | None, str | None]:
    product = values.text(product)
    return product, product and short_name(product, vendor)


def _positive(text: str | None, bits: int = 32) -> int | None:
    return values.number(text, bits=bits) or None


_OWN = {"nvidia": _nvidia, "amd": _amd, "google": _google, "aws": _aws, "intel": _intel}
