"""Reads `nvidia-smi -q -x`, which is slow, and has what an old driver's query lacks."""

from xml.etree import ElementTree

from gpufleet_accelerators.nvidia import fields
from gpufleet_accelerators.nvidia.gpu import MAX_GPUS, Gpu, Slice, number, version
from gpufleet_accelerators.use.processes import Process

# The paths that drivers have used for each field.
_PATHS = {
    fields.UUID: ("uuid",),
    fields.PRODUCT: ("product_name",),
    fields.MEMORY: ("fb_memory_usage/total",),
    fields.DEVICE_ID: ("pci/pci_device_id",),
    fields.MINOR: ("minor_number",),
    fields.MIG_MODE: ("mig_mode/current_mig",),
    fields.VIRTUALIZATION: ("gpu_virtualization_mode/virtualization_mode",),
    fields.POWER_STATE: ("performance_state",),
    fields.RETIREMENT_PENDING: ("retired_pages/pending_retirement", "retired_pages/pending_blacklist"),
    fields.RETIRED_SINGLE_BIT: ("retired_pages/multiple_single_bit_retirement/retired_count",),
    fields.RETIRED_DOUBLE_BIT: ("retired_pages/double_bit_retirement/retired_count",),
    fields.REMAP_PENDING: ("remapped_rows/remapped_row_pending", "remapped_rows"),
    fields.REMAP_FAILED: ("remapped_rows/remapped_row_failure", "remapped_rows"),
    fields.FABRIC_STATE: ("fabric/state",),
    fields.FABRIC_STATUS: ("fabric/status",),
    fields.RECOVERY_ACTION: ("gpu_recovery_action",),
    fields.PCIE_WIDTH: ("pci/pci_gpu_link_info/link_widths/current_link_width",),
    fields.PCIE_MAX_WIDTH: ("pci/pci_gpu_link_info/link_widths/max_link_width",),
    fields.LICENSE: ("vgpu_software_licensed_product/license_status", "grid_licensed_product/license_status"),
    fields.MEMORY_USED: ("fb_memory_usage/used",),
    fields.DISPLAY_ACTIVE: ("display_active",),
    **{name: (name.replace(".", "/"),) for name in fields.SPEED if name.startswith("fabric.")},
    **{
        name: (path := name.replace(".", "/clocks_event_reason_"), fields.before_r535(path))
        for name in fields.SPEED
        if name.startswith("clocks_")
    },
}


def parse(text: str) -> tuple[list[Gpu], str | None]:
    """The GPUs and the CUDA version. Their slices have a size and pids, and no UUID or profile."""
    # Cutting the root out drops warnings, and any entities that a DOCTYPE declares.
    start, end = text.find("<nvidia_smi_log>"), text.rfind("</nvidia_smi_log>")
    try:
        log = ElementTree.fromstring(f"{text[start:end]}</nvidia_smi_log>")
    except (ElementTree.ParseError, ValueError):
        return [], None
    driver = _version(log, "driver_version", "kmd_version") or ""
    gpus = [_gpu(element, index, driver) for index, element in enumerate(log.findall("gpu")[:MAX_GPUS])]
    return gpus, _version(log, "cuda_version", "cuda_umd_version")


def _gpu(element: ElementTree.Element, index: int, driver: str) -> Gpu:
    words = {fields.INDEX: str(index), fields.ADDRESS: element.get("id", ""), fields.DRIVER: driver}
    for name, paths in _PATHS.items():
        # A driver with no element for a feature is older than every GPU that has the feature.
        words[name] = next(filter(None, (_text(element, path) for path in paths)), "N/A")
    words[fields.ECC_ERRORS] = _uncorrected_errors(element)
    if _text(element, "gpu_reset_status/reset_required") == "Yes":
        words[fields.RECOVERY_ACTION] = "Reset"
    processes = [
        Process(
            pid, _text(process, "process_name"), number(_text(process, "used_memory")), _text(process, "type")
        )
        for process in element.iterfind("processes/process_info")
        if (pid := number(_text(process, "pid")))
    ]
    return Gpu(words, _slices(element), processes)


def _slices(gpu: ElementTree.Element) -> list[Slice]:
    pids: dict[tuple[int | None, ...], list[int]] = {}
    for process in gpu.iterfind("processes/process_info"):
        if None not in (instance := _instance(process)) and (pid := number(_text(process, "pid"))):
            pids.setdefault(instance, []).append(pid)
    return [
        Slice(
            uuid="",
            profile=None,
            memory_mib=number(_text(part, "fb_memory_usage/total")),
            pids=pids.get(_instance(part), []),
            used_mib=number(_text(part, "fb_memory_usage/used")),
        )
        for part in gpu.iterfind("mig_devices/mig_device")
    ]


def _instance(element: ElementTree.Element) -> tuple[int | None, ...]:
    return tuple(number(_text(element, path)) for path in ("gpu_instance_id", "compute_instance_id"))


def _uncorrected_errors(element: ElementTree.Element) -> str:
    counters = [counter for counter in element.iterfind("ecc_errors/volatile/*") if "uncorr" in counter.tag]
    counters += element.iterfind("ecc_errors/volatile/double_bit/total")
    counts = [count for counter in counters if (count := number(_text(counter, "."))) is not None]
    return str(sum(counts)) if counts else "N/A"


def _version(log: ElementTree.Element, *paths: str) -> str | None:
    return next(filter(None, (version(_text(log, path)) for path in paths)), None)


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
