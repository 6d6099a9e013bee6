"""NVIDIA's short names, by rules that need no list of products."""

import itertools
import re

_BRANDS = frozenset({"NVIDIA", "TESLA", "GEFORCE", "QUADRO", "GRID"})
_SERIES = frozenset({"RTX", "GTX", "GT", "CMP", "TITAN"})
_GLUED = re.compile(r"(RTX)(A?[0-9]+)|([0-9]+)(TI)")
_VGPU_BOARDS = {
    "A100D": "A100",
    "A100X": "A100",
    "A100DX": "A100",
    "A800D": "A800",
    "A800DX": "A800",
    "H100XM": "H100",
    "H100XL": "H100",
    "H100L": "H100NVL",
    "H800XM": "H800",
    "H800L": "H800NVL",
    "H200X": "H200",
    "H20X": "H20",
    "B200X": "B200",
    "B300X": "B300",
    "GH200L": "GH200",
}
_SPELLINGS = {"ORIN": "Orin", "THOR": "Thor", "TITANXP": "TITANXp", "GRAPHICS": "GraphicsDevice"}
# In the order in which they are appended.
_SUFFIXES = {
    "Ti": {"TI"},
    "SUPER": {"SUPER"},
    "D": {"D"},
    "v2": {"V2"},
    "NVL": {"NVL"},
    "SFF": {"SFF"},
    "Ada": {"ADA"},
    "Laptop": {"LAPTOP", "DESIGN"},
    "Embedded": {"EMBEDDED"},
}


def short_name(raw: str) -> str | None:
    tokens = _tokens(raw)
    if not tokens:
        return None
    base = _base(tokens)
    base = _VGPU_BOARDS.get(base) or _SPELLINGS.get(base) or base
    return base + "".join(suffix for suffix, marks in _SUFFIXES.items() if marks.intersection(tokens[1:]))


def _tokens(raw: str) -> list[str]:
    tokens: list[str] = []
    for word in itertools.takewhile(lambda word: word != "MIG", re.findall(r"[A-Z0-9]+", raw.upper())):
        if glued := _GLUED.fullmatch(word):
            tokens += filter(None, glued.groups())
        elif word not in _BRANDS:
            tokens.append(word)
    return tokens


def _base(tokens: list[str]) -> str:
    match tokens:
        case ["RTX", "PRO", *rest]:
            numbers = [token for token in rest if token.isdigit()]
            return "RTXPRO" + "".join((numbers or [token for token in rest if token[0].isdigit()])[:1])
        case ["RTX", model, *_] if re.match(r"A[0-9]", model):
            return model
        case ["GTX", "TITAN", "X" | "Z" | "BLACK" as variant, *_]:
            return f"GTXTITAN{variant}"
        case [series, model, *_] if series in _SERIES:
            return series + model
        case _:
            return tokens[0]
