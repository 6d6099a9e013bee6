import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_accelerators.names.others import short_name

NAMES = {
    "amd": {
        "AMD_Instinct_MI300X_OAM": "MI300X",
        "AMD Instinct MI300X VF": "MI300X",
        "MI300X-O": "MI300X",
        "AMD INSTINCT MI250 (MCM) OAM AC MBA": "MI250",
        "Aldebaran/MI200 [Instinct MI210]": "MI210",
        "AMD Instinct MI250X / MI250": "MI250X/MI250",
        "AMD Instinct MI455X": "MI455X",
        "AMD Radeon RX 7900 XTX": "RX7900XTX",
        "AMD_Radeon_RX_7900_XT": "RX7900XT",
        "AMD Radeon RX 9070 GRE": "RX9070GRE",
        "Radeon RX 580 Series": "RX580",
        "Radeon RX Vega 64": "RXVega64",
        "Navi 23 [Radeon RX 6600/6600 XT": "RX6600/6600XT",
        "AMD Radeon PRO W7900 Dual Slot": "W7900",
        "AMD Radeon PRO W7800 48GB": "W7800",
        "AMD Radeon AI PRO R9700": "R9700",
        "radeon-pro-v520": "V520",
        "AMD Radeon VII": "RadeonVII",
        "AMD Radeon Pro VII": "RadeonProVII",
        "AMD Radeon(TM) 780M Graphics": "Radeon780M",
        "Granite Ridge [Radeon Graphics]": "GraniteRidge",
        "Phoenix2": "Phoenix2",
        "AMD Radeon Graphics": None,
        "0x74a1": None,
        "N/A": None,
    },
    "intel": {
        "HL-205": "Gaudi",
        "gaudi-hl-205": "Gaudi",
        "HL-225": "Gaudi2",
        "GAUDI2": "Gaudi2",
        "Intel Gaudi 3": "Gaudi3",
        "HL-325L": "Gaudi3",
        "HL-338": "Gaudi3",
        "HL-425": "GaudiHL425",
        "Intel(R) Arc(TM) A380 Graphics": "ArcA380",
        "DG2 [Arc A770]": "ArcA770",
        "Intel(R) Arc(TM) Pro B60 Graphics": "ArcProB60",
        "Intel(R) Data Center GPU Max 1100": "Max1100",
        "Flex_170": "Flex170",
        "Intel(R) Graphics [0x020a]": None,
    },
    "tenstorrent": {
        "n300 L": "n300",
        "n300 R": "n300",
        "p150b": "p150",
        "p100": "p100a",
        "bh-scrappy": "p100a",
        "galaxy-wormhole": "tt-galaxy-wh",
        "tt-galaxy-wh L": "tt-galaxy-wh",
        "galaxy-quasar": "tt-galaxy-quasar",
        "q600a": "q600",
        "unknown": None,
    },
    "google": {
        "tpu-v4-podslice": "v4",
        "tpu-v5-lite-podslice": "v5e",
        "v5litepod-8": "v5e",
        "tpu-v5p-slice": "v5p",
        "TPU v6e": "v6e",
        "tpu7x": "v7x",
        "tpu-v9z-slice": "v9z",
        "TPU": None,
    },
    "aws": {
        "inferentia": "Inferentia",
        "inf2.48xlarge": "Inferentia2",
        "trn1n.32xlarge": "Trainium",
        "AWS Trainium2": "Trainium2",
        "trainium5": "Trainium5",
    },
    "acme": {"Rocket X1": "RocketX1"},
}
CASES = [(vendor, raw, name) for vendor, names in NAMES.items() for raw, name in names.items()]


@pytest.mark.parametrize(("vendor", "raw", "name"), CASES)
def test_a_product_gets_its_short_name_and_keeps_it(vendor, raw, name):
    assert short_name(raw, vendor) == name
    assert short_name(name or "", vendor) == name


def test_different_radeons_never_merge():
    products = [
        f"AMD Radeon {line}{number}{suffix}"
        for line in ("RX ", "PRO W", "PRO V", "PRO ", "")
        for number in (7900, 9900, 10700)
        for suffix in ("", " XT", " XTX", " GRE", "M", "S", " Ultra")
    ]
    assert len({short_name(product, "amd") for product in products}) == len(products)


@given(st.text(), st.sampled_from(sorted(NAMES)))
def test_a_name_is_one_plain_word(raw, vendor):
    name = short_name(raw, vendor)
    assert name is None or (name.isascii() and name.replace("/", "").replace("-", "").isalnum())
