"""Tells whose some work is, and keeps a user from other people's. The shim and the inventory share it."""

from collections.abc import Iterable
from typing import NamedTuple

from gpufleet_rpc.errors import PermissionDeniedError


class Maker(NamedTuple):
    """Who made some work. The rights to it are the user's, and an admin's alone if there is none."""

    user: str
    # The label that an admin gave it.
    owner: str = ""

    def __str__(self) -> str:
        return self.user or (f"{self.owner} (made by an admin)" if self.owner else "an admin")


def others(makers: Iterable[Maker], user_name: str) -> str:
    """Names those who are not this user. It is empty if there are none, or the caller is an admin."""
    return named(maker for maker in makers if user_name and maker.user != user_name)


def named(makers: Iterable[Maker]) -> str:
    distinct = set(makers)
    if any(maker.owner and not maker.user for maker in distinct):
        distinct.discard(Maker(""))
    return " and ".join(sorted(set(map(str, distinct)))[:3])


def check(what: str, makers: Iterable[Maker], user_name: str) -> None:
    if whose := others(makers, user_name):
        raise PermissionDeniedError(f"{what} belongs to {whose}. You may only see and change your own work.")
