"""Substitutes variables in Compose values, such as `${VARIABLE:-default}`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpufleet_compose.context import Context, Scope, ScopedPlace
from gpufleet_documents import Node, Place
from gpufleet_rpc.errors import printable

MAX_DEPTH = 20
# What a value costs beside its text, so that many empty ones reach the limit too.
VALUE_BYTES = 20
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:\$|(?P<bare>{_NAME})|\{{(?:(?P<name>{_NAME})(?P<operator>\}}|:?[-+?]))?)")
_BRACE = re.compile(r"[{}]")


def interpolated(node: Node, scope: Scope, context: Context) -> Node:
    """Also ties each value to `scope`."""
    context.spend(node.place, VALUE_BYTES + len(node.key.written if node.key else ""))
    value = node.value
    if isinstance(value, dict):
        value = {name: interpolated(child, scope, context) for name, child in value.items()}
    elif isinstance(value, list):
        value = [interpolated(child, scope, context) for child in value]
    elif isinstance(value, str):
        value = substitute(value, node.place, scope.variables, context)
    return replace(
        node, value=value, place=ScopedPlace(node.place.path, node.place.line, node.place.column, scope)
    )


def substitute(template: str, place: Place, variables: Mapping[str, str], context: Context) -> str:
    """The result has the type of its first piece, which may be a `HomePath` or a `WorkingPath`."""
    context.spend(place, len(template))
    pieces = list(filter(None, _Substitution(place, variables, context).pieces(template, 0))) or [""]
    return checked(type(pieces[0])("".join(pieces)), place)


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
            elif found["bare"] and found["bare"] not in self.variables and _may_be_a_password(found):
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
        elif not self.context.is_lenient:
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


def _may_be_a_password(reference: re.Match[str]) -> bool:
    """A variable's name is in capitals or starts a word, unlike the end of `pa$word`."""
    before = reference.string[max(reference.start() - 1, 0) : reference.start()]
    return not reference["bare"].isupper() and before not in " \t\n=:/\"'"


def _closing_brace(template: str, start: int) -> int:
    """The one that balances, else the last."""
    depth = 1
    for brace in _BRACE.finditer(template, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return template.rfind("}", start)
