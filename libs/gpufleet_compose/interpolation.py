"""Substitutes variables in Compose values, such as `${VARIABLE:-default}`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpufleet_compose.context import Context
from gpufleet_documents import Node, Place
from gpufleet_rpc.errors import printable

MAX_DEPTH = 20
# What a value costs beside its text, so that many empty ones reach the limit too.
VALUE_BYTES = 20
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:\$|(?P<bare>{_NAME})|\{{(?:(?P<name>{_NAME})(?P<operator>\}}|:?[-+?]))?)")
_BRACE = re.compile(r"[{}]")


def interpolated(node: Node, context: Context) -> Node:
    context.spend(node.place, VALUE_BYTES + len(node.key.written if node.key else ""))
    if isinstance(node.value, dict):
        return replace(node, value={name: interpolated(child, context) for name, child in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=[interpolated(child, context) for child in node.value])
    if isinstance(node.value, str):
        return replace(node, value=substitute(node.value, node.place, context.variables, context))
    return node


def substitute(template: str, place: Place, variables: Mapping[str, str], context: Context) -> str:
    context.spend(place, len(template))
    return checked("".join(_Substitution(place, variables, context).pieces(template, 0)), place)


def checked(value: str, place: Place) -> str:
    if re.search("[\0\ud800-\udfff]", value):
        raise place.error("This value holds a zero byte, or bytes that are not UTF-8. Remove them.")
    return value


@dataclass(frozen=True)
class _Substitution:
    place: Place
    variables: Mapping[str, str]
    context: Context

    def pieces(self, template: str, depth: int) -> Iterator[str]:
        if depth > MAX_DEPTH:
            raise self.place.error(f"Variables are nested more than {MAX_DEPTH} deep.")
        done = 0
        while found := _REFERENCE.search(template, done):
            yield template[done : found.start()]
            done = found.end()
            if found[0] == "$$":
                yield "$"
            elif found["bare"] and found["bare"] not in self.variables:
                # What looks like a name may be the end of a password.
                self.context.warn(
                    self.place, "A `$` here starts a variable that is not set. For a plain `$`, write `$$`."
                )
            elif found["bare"] or found["operator"] == "}":
                yield self._value(found["bare"] or found["name"])
            elif found["name"] and (end := _closing_brace(template, done)) >= 0:
                yield from self._chosen(found["name"], found["operator"], template[done:end], depth)
                done = end + 1
            else:
                raise self.place.error(
                    "A `${` here is not valid. Write ${NAME} or ${NAME:-default}, or `$$` for a plain `$`."
                )
        yield template[done:]

    def _chosen(self, name: str, operator: str, argument: str, depth: int) -> Iterator[str]:
        is_given = bool(self.variables.get(name)) if operator[0] == ":" else name in self.variables
        if operator[-1] == "+":
            yield from self.pieces(argument if is_given else "", depth + 1)
        elif is_given:
            yield self._value(name)
        elif operator[-1] == "-":
            yield from self.pieces(argument, depth + 1)
        else:
            reason = f" ({printable(argument[:200])})" if argument else ""
            raise self.place.error(
                f"The variable {name} needs a value{reason}. Set it in the environment or in .env."
            )

    def _value(self, name: str) -> str:
        if name not in self.variables:
            self.context.warn(self.place, f"The variable {name} is not set, so it is empty.")
        value = self.variables.get(name, "")
        self.context.spend(self.place, VALUE_BYTES + len(value))
        return value


def _closing_brace(template: str, start: int) -> int:
    """The one that balances, else the last."""
    depth = 1
    for brace in _BRACE.finditer(template, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return template.rfind("}", start)
