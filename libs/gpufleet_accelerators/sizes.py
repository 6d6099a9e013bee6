"""Rounds a device's reported memory to the size that it is sold as.

A device reports less: firmware takes a little, and ECC up to a sixteenth.
"""

import math

_USUAL_GB = (8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 96, 128, 144, 160, 192, 256, 288, 384, 432, 512)
# Sold as they are, though they lie just below a usual size.
_UNUSUAL_GB = (11, 94, 141, 180, 186)
_MIN_FRACTION = 0.91
_SURPLUS_MIB = 24

_MODELS_BY_GB = {
    4: "P1000 A400 T400E",
    5: "P2000 P2200",
    6: "GTX980Ti GTX1660 GTX1660Ti GTX1660SUPER",
    8: "P4 M60 M4000 P4000 A1000 GTX1070 GTX1070Ti GTX1080 RTX4000 RTX2060SUPER RTX2070 RTX2070SUPER "
    "RTX2080 RTX2080SUPER RTX3060Ti RTX3070 RTX3070Ti RTX4060 RTX5050 RTX5060",
    11: "GTX1080Ti RTX2080Ti",
    12: "K40 K80 TITANXp RTX3080Ti RTX4070 RTX4070SUPER RTX4070Ti RTX5070",
    16: "T4 T4G A2 A16 P5000 GP100 A4000 RTX5000 RTX2000Ada RTX4070TiSUPER RTX4080 RTX4080SUPER RTX5070Ti "
    "RTX5080 RTXPRO2000",
    20: "A4500 RTX4000Ada RTX4000SFFAda",
    24: "P40 P6000 A10 A10G A30 L2 L4 A5000 A5500 TITANRTX RTX6000 RTX3090 RTX3090Ti RTX4090 RTX4090D "
    "RTX4500Ada RTX5090Dv2 RTXPRO4000 RTXPRO4000SFF",
    32: "V100S GV100 RTX5000Ada RTX5090 RTX5090D RTXPRO4500",
    48: "A40 L20 L40 L40S A6000 RTX8000 RTX5880Ada RTX6000Ada",
    80: "H100 H800",
    84: "RTX6000D",
    94: "H100NVL H800NVL",
    96: "RTXPRO6000",
    128: "GB10",
    141: "H200 H200NVL",
    180: "B200",
    186: "GB200",
    288: "B300 GB300",
}
_CATALOGUE = {name: size for size, names in _MODELS_BY_GB.items() for name in names.split()}


def nominal_gb(memory_mib: int | None, name: str | None = None) -> int | None:
    """With no reported figure, the short `name` answers for a model that is sold in one size only."""
    listed = _CATALOGUE.get(name or "")
    if not memory_mib or memory_mib < 0:
        return listed
    whole = max(1, math.ceil((memory_mib - _SURPLUS_MIB) / 1024))

    def fits(size: int) -> bool:
        return whole <= size and memory_mib >= _MIN_FRACTION * size * 1024

    if listed and fits(listed):
        return listed
    # A round figure is the whole memory, unless it is just what ECC leaves: 15 parts of 16.
    is_round = memory_mib % 2048 == 0 and whole % 15 != 0
    if is_round or whole in _UNUSUAL_GB:
        return whole
    return next(filter(fits, _USUAL_GB), whole)
