"""Reads which images a Dockerfile builds on, and puts others in their place."""

import re
from collections.abc import Iterator, Mapping

from gpufleet_docker import images

_GAP = r"(?:[ \t]|\\[ \t]*\r?\n)"
_NAME = r"[^\s\\]"
_WORDS = re.compile(
    rf"^[ \t]*FROM(?:{_GAP}+--{_NAME}+)*{_GAP}+(?P<base>{_NAME}+)(?:{_GAP}+AS{_GAP}+(?P<stage>\S+))?[ \t\r]*$"
    rf"|^[ \t]*ARG[ \t](?P<declared>.*)|(?P<flags>^[ \t]*(?:COPY|RUN)(?:{_GAP}+--{_NAME}+)+)",
    re.IGNORECASE | re.MULTILINE,
)
_FROM_FLAG = re.compile(r"""(?:--|[=,])from=["']?([^\s,"'\\]+)""")
_DECLARATION = re.compile(r"""(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^${}]*))?\})")
# No image has a longer name, and variables that name each other could grow without end.
_LONGEST = 1024


def bases(dockerfile: str, args: Mapping[str, str]) -> list[str]:
    """The images that `FROM`, `COPY --from` and `RUN --mount` name, as far as their names can be told."""
    return list(dict.fromkeys(name for _, name in _mentions(dockerfile, args)))


def with_bases(dockerfile: str, args: Mapping[str, str], replacements: Mapping[str, str]) -> str:
    """The keys of `replacements` are as `bases` gives them."""
    pieces, position = [], 0
    for (start, end), name in _mentions(dockerfile, args):
        if name in replacements:
            pieces += [dockerfile[position:start], replacements[name]]
            position = end
    return "".join([*pieces, dockerfile[position:]])


def _mentions(dockerfile: str, args: Mapping[str, str]) -> Iterator[tuple[tuple[int, int], str]]:
    values: dict[str, str] = {}
    stages, has_begun = {"scratch"}, False
    for words in _WORDS.finditer(dockerfile):
        spans = []
        if words["base"]:
            spans, has_begun = [words.span("base")], True
        elif words["flags"]:
            spans = [flag.span(1) for flag in _FROM_FLAG.finditer(dockerfile, *words.span())]
        elif not has_begun:
            for name, default in _DECLARATION.findall(words["declared"]):
                values[name] = (args[name] if name in args else _expanded(default, values))[:_LONGEST]
        for start, end in spans:
            name = _expanded(dockerfile[start:end], values)
            if images.is_valid(name) and name.lower() not in stages and not name.isdigit():
                yield (start, end), name
        stages.add((words["stage"] or "").lower())


def _expanded(word: str, values: Mapping[str, str]) -> str:
    unquoted = word[:_LONGEST].strip("\"'")
    return _VARIABLE.sub(lambda found: values.get(found[1] or found[2]) or found[3] or "", unquoted)
