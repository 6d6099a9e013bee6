"""Evaluates an image's `NVIDIA_REQUIRE_*` constraints as NVIDIA's container toolkit does.

In an expression a space is OR, and a comma is AND, which binds tighter. None stands for unknown.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpufleet_drivers import cuda, tables
from gpufleet_drivers.cuda import Fit, Verdict
from gpufleet_drivers.platforms import NVIDIA, Platform
from gpufleet_drivers.versions import COMPARISONS, NUMBER, cuda_text, numbers

DISABLE = "NVIDIA_DISABLE_REQUIRE"
ROCM_VARIABLES = ("ROCM_VERSION", "ROCM_PATH", "ROCM_HOME", "PYTORCH_ROCM_ARCH")
_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_TERM = re.compile(rf"(?ai)(cuda|driver|arch)(>=|<=|!=|>|<|=)({NUMBER})|(brand)(!=|=)(\w{{1,32}})")
_MAX_QUOTED = 80
# Each is tried against every term, and an image is anyone's.
_MAX_NAMED_DRIVERS = 32


class _Term(NamedTuple):
    key: str
    sign: str
    value: str


class _MalformedError(ValueError):
    pass


def is_disabled(variables: Mapping[str, str]) -> bool:
    return variables.get(DISABLE) in _TRUE


def of_environment(variables: Mapping[str, str]) -> list[str]:
    """The expressions that must all hold."""
    if is_disabled(variables):
        return []
    expressions = [
        value
        for name, value in sorted(variables.items())
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK") and value
    ]
    # A Dockerfile that builds for both vendors may leave CUDA_VERSION in its ROCm image.
    implied = numbers(variables.get("CUDA_VERSION", ""))
    if implied and not any(map(variables.get, ("NVIDIA_REQUIRE_CUDA", *ROCM_VARIABLES))):
        expressions.append(f"cuda>={cuda_text(implied)}")
    return expressions


def check(platform: Platform, expressions: Sequence[str]) -> Verdict:
    """What the hook would say: RUNS, CANNOT or UNKNOWN."""
    try:
        outcomes = {expression: _holds(expression, platform) for expression in expressions}
    except _MalformedError:
        reason = "an NVIDIA_REQUIRE_* variable is malformed, where a term is like `cuda>=12.8`"
        return Verdict(Fit.CANNOT, reason)
    for expression, holds in outcomes.items():
        if holds is False:
            reason = f"it requires {_headline(expression)}, and {_found(expression, platform)}"
            return Verdict(Fit.CANNOT, reason, _least_driver(platform, expressions))
    for expression, holds in outcomes.items():
        if holds is None:
            return Verdict(Fit.UNKNOWN, f"whether it has {_headline(expression)} is unknown")
    return Verdict(Fit.RUNS, platform.driver_in_words if expressions else "it requires nothing")


def judge(platform: Platform, expressions: Sequence[str]) -> Verdict:
    """As `check`, and tells how a driver that is let through with an older CUDA would run the image."""
    if platform.vendor != NVIDIA:
        return cuda.NOT_NVIDIA if expressions else Verdict(Fit.RUNS, "it requires nothing")
    verdict = check(platform, expressions)
    minimums = (term for term in _terms(expressions) if term.key == "cuda" and term.sign == ">=")
    built_with = max((numbers(term.value) for term in minimums), default=())
    if built_with in tables.least_drivers() and (limit := cuda.too_new_for_card(platform, built_with)):
        return limit
    if verdict.fit is not Fit.RUNS and built_with > max(platform.cuda, *tables.least_drivers()):
        return cuda.beyond_tables(platform, built_with)
    if verdict.fit is not Fit.RUNS or not () < platform.cuda < built_with:
        return verdict
    least = tables.least_drivers().get(built_with)
    fit = Fit.MINOR_VERSION if platform.cuda[0] == built_with[0] else Fit.FORWARD
    return Verdict(fit, verdict.reason, platform.upgrade_to(least) if least else "")


def _holds(expression: str, platform: Platform) -> bool | None:
    """Like the hook, it reads no further than it must, so a malformed term may go unseen."""
    outcomes = set()
    for alternative in filter(None, expression.split(" ")):
        outcome: bool | None = True
        for text in filter(None, alternative.split(",")):
            holds = _term_holds(_term(text), platform)
            if not holds and (outcome := holds) is False:
                break
        if outcome:
            return True
        outcomes.add(outcome)
    return None if None in outcomes else not outcomes


def _term(text: str) -> _Term:
    if not (found := _TERM.fullmatch(text)):
        raise _MalformedError
    return _Term(*(part.lower() for part in found.groups() if part))


def _terms(expressions: Sequence[str]) -> Iterator[_Term]:
    return (
        _term(text)
        for expression in expressions
        for text in re.split("[ ,]", expression)
        if _TERM.fullmatch(text)
    )


def _term_holds(term: _Term, platform: Platform) -> bool | None:
    if term.key == "brand":
        return (term.value in platform.brands) == (term.sign == "=") if platform.brands else None
    wanted = numbers(term.value)
    if term.key == "cuda":
        has = platform.cuda
        if has < wanted and not platform.reported_cuda and wanted not in tables.least_drivers():
            return None
        if not has and platform.linux_driver:
            # It is older than every release in the tables.
            has = (0,)
    else:
        has = numbers(platform.driver if term.key == "driver" else platform.capability)
    return COMPARISONS[term.sign](has, wanted) if has else None


def _headline(expression: str) -> str:
    """Real images go on to list dozens of brands and branches."""
    first, *others = expression.split()
    shown = ",".join("".join(term) for term in _terms([first]))[:_MAX_QUOTED]
    return (
        f"{shown} or one of {len(others)} alternatives"
        if others[1:]
        else f"{shown}{' or its alternative' * len(others)}"
    )


def _found(expression: str, platform: Platform) -> str:
    keys = {term.key for term in _terms(expression.split()[:1])}
    facts = [platform.driver_in_words] if keys & {"cuda", "driver"} else []
    facts += [f"the GPU has compute capability {platform.capability or 'unknown'}"] if "arch" in keys else []
    facts += [f"the GPU is {platform.product or platform.model or 'unknown'}"] if "brand" in keys else []
    return " and ".join(facts)


def _least_driver(platform: Platform, expressions: Sequence[str]) -> str:
    floors = (term.value for term in _terms(expressions) if term.key == "driver" and term.sign in (">=", "="))
    named = list(dict.fromkeys(floors))[:_MAX_NAMED_DRIVERS]
    for driver in sorted([*tables.least_drivers().values(), *named], key=numbers):
        upgraded = platform._replace(driver=driver, reported_cuda="", wsl=False)
        try:
            if numbers(driver) > numbers(platform.driver) and all(
                _holds(expression, upgraded) for expression in expressions
            ):
                return platform.upgrade_to(driver)
        except _MalformedError:
            break
    return ""
