"""Finds the accelerators that a container's configuration gives it access to."""

import os
from collections.abc import Iterable, Iterator

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet_accelerators.files import Files
from gpufleet_accelerators.runtimes import RUNTIMES, expand_ranges
from gpufleet_docker.engine import Json

WSL_NODE = "/dev/dxg"
_CDI_VENDORS = {"nvidia.com": "nvidia", "amd.com": "amd", "intel.com": "intel", "habana.ai": "intel"}


def variables(config: Json) -> dict[str, str]:
    return {
        name: value for name, _, value in (variable.partition("=") for variable in config.get("Env") or ())
    }


def settings_of(inspected: Json) -> Json:
    """Just what `of_container` needs, so that nobody's secrets are kept."""
    settings = {key: inspected["HostConfig"].get(key) for key in ("DeviceRequests", "Devices", "Runtime")}
    return settings | {
        "Env": [variable for variable in inspected["Config"].get("Env") or () if "_VISIBLE_" in variable]
    }


def of_container(settings: Json, present: list[Accelerator], files: Files) -> set[str]:
    reached = [
        *(
            accelerator
            for request in settings.get("DeviceRequests") or ()
            for accelerator in of_request(request, present)
        ),
        *(
            accelerator
            for device in settings.get("Devices") or ()
            for accelerator in of_device(device, present, files)
        ),
        *_of_runtime(settings.get("Runtime") or "", variables(settings), present),
    ]
    return {accelerator.id for accelerator in reached}


def of_request(request: Json, present: list[Accelerator]) -> Iterator[Accelerator]:
    driver, names = request.get("Driver") or "", request.get("DeviceIDs") or []
    if driver == "cdi":
        for kind, _, name in (device_name.partition("=") for device_name in names):
            domain = kind.partition("/")[0]
            for known, vendor in _CDI_VENDORS.items():
                yield from _named(vendor, [name], present) if domain.endswith(known) else ()
        return
    has_nvidia = any(accelerator.vendor == "nvidia" for accelerator in present)
    count = min(request.get("Count") or 0, len(present))
    names = names or (["all"] if count < 0 else [str(index) for index in range(count)])
    yield from _named(driver or ("nvidia" if has_nvidia else "amd"), names, present)


def of_device(device: Json, present: list[Accelerator], files: Files) -> list[Accelerator]:
    """A path may be a folder of nodes or a link to one. Failing that, the name inside tells."""
    outside, inside = (os.path.normpath(device.get(key) or "?") for key in ("PathOnHost", "PathInContainer"))
    for path in (outside, f"/{files.resolve(outside)}", inside):
        if path == WSL_NODE:
            return present
        if found := [
            accelerator
            for accelerator in present
            if any(f"{node}/".startswith(f"{path}/") for node in accelerator.device_nodes)
        ]:
            return found
    return []


def _of_runtime(
    runtime: str, environment: dict[str, str], present: list[Accelerator]
) -> Iterator[Accelerator]:
    for vendor, (name, variable) in RUNTIMES.items():
        if runtime.startswith(name):
            candidates = [
                accelerator for accelerator in present if vendor != "intel" or is_gaudi(accelerator)
            ]
            names = [item.rpartition("=")[2].strip() for item in environment.get(variable, "").split(",")]
            yield from _named(vendor, names, candidates)


def is_gaudi(accelerator: Accelerator) -> bool:
    return accelerator.vendor == "intel" and accelerator.pci_id.startswith("1da3:")


def _named(vendor: str, names: Iterable[str], present: list[Accelerator]) -> Iterator[Accelerator]:
    """A GPU's name covers its MIG slices."""
    wanted = {name.lower() for name in expand_ranges(vendor, names) if name}
    of_vendor = [accelerator for accelerator in present if accelerator.vendor == vendor]
    direct = {accelerator.id for accelerator in of_vendor if wanted & _names(accelerator, of_vendor)}
    return (accelerator for accelerator in of_vendor if direct & {accelerator.id, accelerator.parent_id})


def _names(accelerator: Accelerator, present: list[Accelerator]) -> set[str]:
    names = {"all", accelerator.id.lower(), accelerator.hardware_id.lower()}
    if accelerator.vendor == "amd" and accelerator.hardware_id:
        serial = accelerator.hardware_id.lower()
        names |= {f"0x{serial}", f"0x{serial.lstrip('0')}"}
    if parent := next((gpu for gpu in present if gpu.id == accelerator.parent_id), None):
        siblings = [gpu.id for gpu in present if gpu.parent_id == parent.id]
        names.add(f"{parent.index}:{siblings.index(accelerator.id)}")
    elif accelerator.HasField("index"):
        names.add(str(accelerator.index))
    return names
