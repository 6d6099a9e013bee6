"""Reads a service's `devices`.

An accelerator's device node or CDI name requests it, and any other device is passed through.
"""

import posixpath
import re
from dataclasses import dataclass, field, replace

from gpufleet_compose.claims import Wish, by_ids
from gpufleet_compose.context import Context
from gpufleet_compose.values import Json, fields, items, matching, part, required, shown, spelt
from gpufleet_documents import Node

_CDI_NAME = re.compile(r"[\w.-]+/[\w.-]+=[\w.:-]+")
_CDI_VENDORS = {
    r"(\w+\.)*nvidia\.com/gpu": "nvidia",
    r"amd\.com/gpu": "amd",
    r"intel\.com/gpu|(intel\.com|habana\.ai)/gaudi": "intel",
    r"tenstorrent\.com/.+": "tenstorrent",
}
# The group is the accelerator's node or index. Without it, the path stands for all of the vendor's.
_ACCELERATORS = {
    r"(/dev/dri/renderD[0-9]+)": "",
    r"(/dev/nvidia[0-9]+)": "nvidia",
    r"/dev/tenstorrent(?:/([0-9]+))?": "tenstorrent",
    r"/dev/accel(?:/accel([0-9]+))?": "intel",
    r"/dev/hl([0-9]+)": "intel",
    r"/dev/neuron([0-9]+)": "aws",
    r"/dev/accel([0-9]+)": "google",
}
# Nodes that come with a claimed accelerator. By themselves, these first ones reach every GPU.
_GATEWAYS = {"/dev/kfd": "amd", "/dev/dri": "", "/dev/dxg": ""}
_COMPANIONS = re.compile(
    r"/dev/(nvidia(ctl|-uvm|-uvm-tools|-modeset|-caps(/.+)?)|(accel/accel|hl)_controlD[0-9]+|dri/(card[0-9]+|by-path))"
)
_ALIASES = re.compile(r"/dev/(dri|tenstorrent)/.+")
_PERMISSIONS = matching(r"[rwm]{1,3}", "written with permissions among r, w and m")


@dataclass
class Devices:
    """A service's `devices`, sorted into requests for accelerators and devices to pass through."""

    wishes: list[Wish] = field(default_factory=list)
    passed: list[Json] = field(default_factory=list)
    gateways: dict[str, Node] = field(default_factory=dict)
    companions: dict[str, Node] = field(default_factory=dict)

    def host_config(self) -> Json:
        paths = [device for device in self.passed if device["PathOnHost"].startswith("/")]
        names = [device["PathOnHost"] for device in self.passed if not device["PathOnHost"].startswith("/")]
        return {"Devices": paths, "DeviceRequests": [{"Driver": "cdi", "DeviceIDs": names}] if names else []}

    def completed(self, wishes: list[Wish], context: Context) -> list[Wish]:
        """All of the service's wishes, with what its shared nodes say about them."""
        if kfd := self.gateways.get("/dev/kfd"):
            wishes = [wish if wish.vendor else replace(wish, vendor="amd") for wish in wishes]
            if all(wish.vendor != "amd" for wish in wishes):
                wishes.append(Wish(kfd, "amd"))
        if wishes:
            return list(map(self._beside_nodes, wishes))
        if self.gateways:
            return [Wish(next(iter(self.gateways.values())))]
        for source, node in self.companions.items():
            if source.startswith("/dev/dri/"):
                context.warn(node.place, "This takes every GPU. For one, add its node: /dev/dri/renderD128.")
                return [Wish(node)]
        for node in list(self.companions.values())[:1]:
            context.warn(node.place, f"{shown(node)} names no GPU. Add the GPU's own node, or `gpus`.")
        return []

    def _beside_nodes(self, wish: Wish) -> Wish:
        """A count beside as many nodes of one vendor asks for those same GPUs."""
        if wish.count is None:
            return wish
        if not wish.vendor and any(not own.vendor for own in self.wishes):
            # The Engine gives a request without a driver to NVIDIA, beside the render node's GPU.
            return replace(wish, vendor="nvidia")
        implied = "amd" if "/dev/kfd" in self.gateways else ""
        same = [own for own in self.wishes if wish.vendor in ("", own.vendor or implied)]
        ids = tuple(device_id for own in same for device_id in own.ids)
        return (
            replace(wish, vendor=wish.vendor or same[0].vendor, count=None, ids=ids)
            if len(ids) >= wish.count
            else wish
        )


def devices(node: Node | None, context: Context) -> Devices:
    found = Devices()
    by_target = {
        mapping["PathInContainer"]: (item, mapping) for item in items(node) for mapping in [mapping_of(item)]
    }
    for target, (item, mapping) in by_target.items():
        source = _clean(mapping["PathOnHost"])
        if wish := _wish(item, source):
            found.wishes.append(wish)
        elif source in _GATEWAYS:
            found.gateways[source] = item
        elif _COMPANIONS.fullmatch(source):
            found.companions[source] = item
        else:
            found.passed.append(mapping)
            continue
        if _clean(target) != source:
            context.warn(
                item.place, "An accelerator keeps its own path in the container, so this target is not used."
            )
    return found


def cdi_wish(node: Node, name: str) -> Wish:
    if wish := _cdi_accelerator(node, name):
        return wish
    raise node.expected("an accelerator's CDI name, such as nvidia.com/gpu=all")


def _cdi_accelerator(node: Node, name: str) -> Wish | None:
    kind, _, device = name.partition("=")
    vendors = (vendor for pattern, vendor in _CDI_VENDORS.items() if re.fullmatch(pattern, kind))
    return next((by_ids(node, vendor, [device]) for vendor in vendors), None)


def _clean(path: str) -> str:
    return posixpath.normpath(re.sub("^/+", "/", path))


def _wish(node: Node, source: str) -> Wish | None:
    if _CDI_NAME.fullmatch(source):
        return _cdi_accelerator(node, source)
    if not source.startswith("/"):
        raise node.expected("an absolute path, or a CDI name such as nvidia.com/gpu=all")
    for pattern, vendor in _ACCELERATORS.items():
        if found := re.fullmatch(pattern, source):
            return by_ids(node, vendor, [found[1] or "all"])
    if _ALIASES.fullmatch(source) and not _COMPANIONS.fullmatch(source):
        raise node.expected("the accelerator's own node, such as /dev/dri/renderD128")
    return None


def mapping_of(node: Node) -> Json:
    keys = ("source", "target", "permissions")
    if isinstance(node.value, dict):
        given = fields(node, keys)
    else:
        pieces = [spelt(node)] if _CDI_NAME.fullmatch(spelt(node)) else spelt(node).split(":")
        if len(pieces) > len(keys):
            raise node.expected("SOURCE, SOURCE:TARGET or SOURCE:TARGET:PERMISSIONS")
        given = {key: part(node, piece) for key, piece in zip(keys, pieces, strict=False) if piece}
    source = required(given, "source", node)
    return {
        "PathOnHost": spelt(source),
        "PathInContainer": spelt(given.get("target", source)),
        "CgroupPermissions": _PERMISSIONS(given["permissions"]) if "permissions" in given else "rwm",
    }
