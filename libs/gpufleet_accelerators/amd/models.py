"""What an AMD GPU's PCI ids tell about it."""

import re

from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.names.others import short_name

VENDOR = 0x1002
# The Rage XL and ES1000, which drive a server's console.
BMC_DISPLAYS = frozenset({0x4752, 0x515E, 0x5969})
VIRTUAL_FUNCTIONS = frozenset(
    {0x686C, 0x73AE, 0x7410, 0x7461, 0x74B5, 0x74B6, 0x74B9, 0x74BD, 0x75B0, 0x75B3}
)

# A name with a slash stands for the products that share an id.
_IDS = {
    "MI25": (0x6860, 0x686C),
    "MI50": (0x66A1,),
    "MI100": (0x738C, 0x738E),
    "MI210": (0x740F, 0x7410),
    "MI250X": (0x7408,),
    "MI250X/MI250": (0x740C,),
    "MI300A": (0x74A0,),
    "MI300X": (0x74A1, 0x74A9, 0x74B5, 0x74BD),
    "MI308X": (0x74A2, 0x74A8, 0x74B6),
    "MI325X": (0x74A5, 0x74B9),
    "MI350P": (0x75A8,),
    "MI350X": (0x75A0, 0x75B0),
    "MI355X": (0x75A3, 0x75B3),
    "V520": (0x7362,),
    "V620": (0x73A1, 0x73AE),
    "V710": (0x7460, 0x7461),
    "W6800": (0x73A3,),
    "W7700": (0x7470,),
    "W7800": (0x7449, 0x745E),
    "W7900": (0x7448, 0x744A),
    "W7900D": (0x744B,),
    "R9700": (0x7551,),
    "RadeonVII": (0x66AF,),
    "RX6600/6600XT": (0x73FF,),
    "RX6700/6700XT/6750XT": (0x73DF,),
    "RX6800/6800XT/6900XT": (0x73BF,),
    "RX6900XT": (0x73AF,),
    "RX6950XT": (0x73A5,),
    "RX7600/7600XT/W7600": (0x7480,),
    "RX7700XT/7800XT": (0x747E,),
    "RX7900XT/7900XTX/7900GRE": (0x744C,),
    "RX9060/9060XT": (0x7590,),
    "RX9070/9070XT/9070GRE": (0x7550,),
    # Integrated GPUs are sold under too many names, so they go by their processor's code name.
    "Raven": (0x15DD,),
    "Picasso": (0x15D8,),
    "Renoir": (0x1636,),
    "Lucienne": (0x164C,),
    "Cezanne": (0x1638,),
    "Barcelo": (0x15E7,),
    "VanGogh": (0x163F,),
    "Sephiroth": (0x1435,),
    "Rembrandt": (0x1681,),
    "Raphael": (0x164E,),
    "Phoenix": (0x15BF,),
    "Phoenix2": (0x15C8,),
    "HawkPoint": (0x1900,),
    "HawkPoint2": (0x1901,),
    "GraniteRidge": (0x13C0,),
    "Strix": (0x150E,),
    "StrixHalo": (0x1586,),
    "Krackan": (0x1114,),
}
_NAMES = {device: name for name, devices in _IDS.items() for device in devices}
_REVISIONS: dict[int, dict[str, tuple[int, ...]]] = {
    0x73BF: {"RX6800": (0xC3,), "RX6800XT": (0xC1,), "RX6900XT": (0xC0,)},
    0x73DF: {
        "RX6700": (0xDF, 0xFF),
        "RX6700M": (0xCF,),
        "RX6700XT": (0xC1, 0xC5),
        "RX6750XT": (0xC0,),
        "RX6800M": (0xC2, 0xC3),
    },
    0x73FF: {"RX6600": (0xC7,), "RX6600M": (0xC3,), "RX6600S": (0xCB,), "RX6600XT": (0xC1,)},
    0x744C: {"RX7900GRE": (0xCE,), "RX7900M": (0xCF,), "RX7900XT": (0xCC,), "RX7900XTX": (0xC8,)},
    0x747E: {"RX7700": (0xDB,), "RX7700XT": (0xFF,), "RX7800M": (0xD8,), "RX7800XT": (0xC8,)},
    0x7480: {"RX7600": (0xCF,), "RX7600S": (0xC3,), "RX7600XT": (0xC0,), "RX7700S": (0xC1,), "W7600": (0,)},
    0x7550: {"RX9070": (0xC3,), "RX9070GRE": (0xC2,), "RX9070XT": (0xC0,)},
    0x7590: {"RX9060": (0xC7,), "RX9060XT": (0xC0,)},
}
# For a card that cannot tell its memory, as one without a driver cannot.
SIZES_GB = {
    "MI100": 32,
    "MI210": 64,
    "MI300A": 128,
    "MI300X": 192,
    "MI325X": 256,
    "MI350X": 288,
    "MI355X": 288,
}
_LIBDRM_TABLES = ("opt/amdgpu/share/libdrm/amdgpu.ids", "usr/share/libdrm/amdgpu.ids")
_MI300A = 0x74A0
_INTEGRATED_TARGETS = re.compile(r"gfx(90[29c]|103[3567]|1103|115.)")


def exact_name(device: int | None, revision: int | None) -> str | None:
    """None unless the ids name one product."""
    by_revision = (
        name for name, revisions in _REVISIONS.get(device or 0, {}).items() if revision in revisions
    )
    name = next(by_revision, _NAMES.get(device or 0))
    return None if name is None or "/" in name else name


def likely_name(device: int | None, product: str) -> str | None:
    """For ids that are new, or that several products share."""
    own, shared = short_name(product, "amd"), _NAMES.get(device or 0)
    is_one_product = own and "/" not in own and re.search(r"(?i)radeon|instinct|MI[0-9]", product)
    return own if is_one_product else shared or own


def product_in_libdrm(machine: Machine, device: int, revision: int | None) -> str | None:
    """The host's own table knows the cards that are newer, or older, than the one here."""
    if revision is not None:
        for table in _LIBDRM_TABLES:
            row = re.search(rf"(?im)^{device:04x},\s*{revision:02x},[ \t]*(\S.*)", machine.read(table) or "")
            if row:
                return row[1]
    return None


def is_integrated(device: int | None, target: str) -> bool:
    # AMD numbers its processors' graphics in ranges of their own.
    in_range = device is not None and (0x1000 <= device < 0x2000 or 0x9600 <= device < 0x9A00)
    return in_range or device == _MI300A or bool(_INTEGRATED_TARGETS.fullmatch(target))


def is_made_for_compute(name: str, target: str) -> bool:
    """Whether an integrated GPU is one that people buy to compute on."""
    return name.startswith("MI") or name == "StrixHalo" or bool(re.fullmatch(r"gfx(9[4-9].|1151)", target))
