"""Parses and matches tolerations of Kubernetes taints, written as for `kubectl taint`: `key=value:Effect`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gpufleet_rpc.errors import InvalidArgumentError, quoted

MAX_TOLERATIONS = 32
_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_NAME}"


@dataclass(frozen=True, slots=True)
class Tolerations:
    """The taints that a request accepts.

    A taint is `in` them if one toleration has its key, and also its value and effect where it gives those.
    """

    texts: tuple[str, ...] = ()

    def __contains__(self, taint: object) -> bool:
        key, value, effect = _parts(str(taint))
        return any(
            own_key == key and own_value in (None, value or "") and own_effect in (None, effect)
            for own_key, own_value, own_effect in map(_parts, self.texts)
        )


NO_TOLERATIONS = Tolerations()


def parse_tolerations(texts: Iterable[str]) -> Tolerations:
    checked = tuple(map(check_toleration, texts))
    if len(checked) > MAX_TOLERATIONS:
        raise InvalidArgumentError(f"There are {len(checked)} tolerations. Give at most {MAX_TOLERATIONS}.")
    return Tolerations(checked)


def check_toleration(text: str) -> str:
    key, value, effect = _parts(text)
    if not re.fullmatch(_KEY, key):
        fault = f"{quoted(key)} is not a taint's key"
    elif value and not re.fullmatch(_NAME, value):
        fault = f"{quoted(value)} is not a taint's value"
    elif effect not in (None, *_EFFECTS):
        fault = f"the effect is not {', '.join(_EFFECTS[:-1])} or {_EFFECTS[-1]}"
    else:
        return text
    raise InvalidArgumentError(
        f"In the toleration {quoted(text)}: {fault}. Write one like sku, sku=gpu or sku=gpu:NoSchedule."
    )


def _parts(text: str) -> tuple[str, str | None, str | None]:
    """The key, value and effect. A part that is left out is None."""
    rest, colon, effect = text.partition(":")
    key, equals, value = rest.partition("=")
    return key, value if equals else None, effect if colon else None
