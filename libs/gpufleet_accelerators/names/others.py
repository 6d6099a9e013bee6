"""Short names of every vendor's products but NVIDIA's.

Each rule drops the words that say nothing and keeps the rest, so a new product gets a name of its own.
"""

import re
from collections.abc import Callable, Collection, Iterable

_AMD_NOISE = frozenset(
    {"AMD", "ATI", "ADVANCED", "MICRO", "DEVICES", "INC", "INSTINCT", "GPU", "GRAPHICS", "SERIES"}
    | {"OAM", "PCIE", "VF", "MXGPU", "DUAL", "SLOT", "OEM", "SHARED"}
)
_AMD_BRANDS = ("RADEON", "AI", "PRO")
_INTEL_NOISE = frozenset({"INTEL", "CORPORATION", "HABANA", "DATA", "CENTER", "GPU", "GRAPHICS", "SERIES"})
_INITIALS = frozenset({"RX", "WX", "HD", "UHD", "XT", "XTX", "XL", "GRE", "GME", "VII", "AI"})
_TENSTORRENT_ALIASES = {"p100": "p100a", "bh-scrappy": "p100a"}
_GALAXY_CHIPS = {"wormhole": "wh", "blackhole": "bh"}
_TPU_ALIASES = {"5lite": "5e", "5": "5p", "6lite": "6e"}


def short_name(raw: str, vendor: str) -> str | None:
    """None if the text names no product, as `AMD Radeon Graphics` does not."""
    text = re.sub(r"(?i)\((?:R|TM)\)|\b0x[0-9a-f]+\b|\bN/A\b|\bunknown\b", " ", raw[:200])
    return _RULES.get(vendor, _plain)(text) or None


def _amd(text: str) -> str:
    # The PCI database writes `Chip [Product/Product]`, and tools cut that short.
    chip, _, products = text.replace("[AMD/ATI]", "").partition("[")
    return _amd_products(products.partition("]")[0]) or _amd_products(chip)


def _amd_products(text: str) -> str:
    if instincts := re.findall(r"(?<![A-Z0-9])MI[ _-]?([0-9]+[A-Z]*)(?![A-Z0-9])", text.upper()):
        return _alternatives(f"MI{model}" for model in instincts)
    first, *others = (_without(_AMD_NOISE, _words(part)) for part in text.split("/"))
    model = _without(_AMD_BRANDS, first)
    if not model:
        return ""
    # `RX 7900` and `W7900` stand alone. `780M` and `VII` need their brand.
    stands_alone = re.match(r"[A-Z]{1,2}[0-9]|RX", "".join(model))
    names = [model if stands_alone else first, *(_without(_AMD_BRANDS, words) for words in others)]
    return _alternatives(map(_joined, names))


def _intel(text: str) -> str:
    upper = text.upper()
    if generation := re.search(r"GAUDI[ _-]?([0-9]{1,2})(?![0-9]|[ _-]?GB)", upper):
        return f"Gaudi{generation[1]}" if generation[1] != "1" else "Gaudi"
    if board := re.search(r"HL[ _-]?([2-9][0-9]{2})", upper):
        generations = (("20", "Gaudi"), ("2", "Gaudi2"), ("3", "Gaudi3"))
        return next((name for start, name in generations if board[1].startswith(start)), f"GaudiHL{board[1]}")
    if "GAUDI" in upper:
        return "Gaudi"
    chip, _, product = text.partition("[")
    return _joined(_without(_INTEL_NOISE, _words(product)) or _without(_INTEL_NOISE, _words(chip)))


def _tenstorrent(text: str) -> str:
    # L and R are the two chips of one board.
    words = [word.lower() for word in _without(("TENSTORRENT", "TT", "L", "R"), _words(text))]
    if "galaxy" in words:
        return "-".join(("tt-galaxy", *(_GALAXY_CHIPS.get(word, word) for word in words if word != "galaxy")))
    # A letter after the number tells the cooler.
    boards = (match[1] for word in words if (match := re.fullmatch(r"([a-z][0-9]{2,})[a-z]?", word)))
    name = next(boards, "-".join(words))
    return _TENSTORRENT_ALIASES.get(name, name)


def _google(text: str) -> str:
    match = re.search(
        r"(?:tpu[ _-]?v?|(?<![a-z0-9])v|^(?=[0-9]+x$))([0-9]+)(?:[ _-]?(lite)|([a-z]+))?", text.lower()
    )
    if not match:
        return _joined(_without(("GOOGLE", "CLOUD", "TPU"), _words(text)))
    generation = "".join(filter(None, match.groups()))
    return f"v{_TPU_ALIASES.get(generation, generation)}"


def _aws(text: str) -> str:
    match = re.search(r"(?<![a-z])(inf(?:erentia)?|trainium|trn)[ _-]?([0-9]*)(?![a-z]{2})", text.lower())
    if not match:
        return _joined(_without(("AWS", "AMAZON", "NEURON"), _words(text)))
    family = "Inferentia" if match[1].startswith("inf") else "Trainium"
    return family if match[2] == "1" else f"{family}{match[2]}"


def _plain(text: str) -> str:
    return _joined(_words(text))


def _words(text: str) -> list[str]:
    """In upper case, without memory sizes."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=Radeon)(?=[0-9])|(?<=^RX)(?=Vega)", " ", text)
    return [word for word in re.findall(r"[A-Z0-9]+", spaced.upper()) if not re.fullmatch(r"[0-9]+GB?", word)]


def _without(noise: Collection[str], words: list[str]) -> list[str]:
    return [word for word in words if word not in noise]


def _joined(words: list[str]) -> str:
    def spell(word: str) -> str:
        return word if word in _INITIALS or not re.match(r"[A-Z]{3}|[A-Z]+$", word) else word.capitalize()

    return "".join(map(spell, words))


def _alternatives(names: Iterable[str]) -> str:
    return "/".join(dict.fromkeys(filter(None, names)))


_RULES: dict[str, Callable[[str], str]] = {
    "amd": _amd,
    "aws": _aws,
    "google": _google,
    "intel": _intel,
    "tenstorrent": _tenstorrent,
}
