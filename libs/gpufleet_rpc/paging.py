"""Splits listings into pages. A token holds the last name sent, so a change between pages skips nothing."""

import base64
from collections.abc import Mapping
from typing import Protocol, TypeVar

from gpufleet_rpc.channels import MAX_MESSAGE_BYTES
from gpufleet_rpc.errors import InvalidArgumentError

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
# Fits the limit that gRPC clients have by default.
MAX_PAGE_BYTES = MAX_MESSAGE_BYTES - 2**16
_PREFIX = b"after:"

_Item = TypeVar("_Item")


class Request(Protocol):
    """Any list request that has a page size and a page token."""

    page_size: int
    page_token: str


def size(request: Request) -> int:
    if not 0 <= request.page_size <= MAX_PAGE_SIZE:
        raise InvalidArgumentError(
            f"page_size must be from 1 to {MAX_PAGE_SIZE}. next_page_token leads to the rest."
        )
    return request.page_size or DEFAULT_PAGE_SIZE


def token(last: str) -> str:
    return base64.urlsafe_b64encode(_PREFIX + last.encode()).decode().rstrip("=")


def position(request: Request) -> str:
    """What `token` was given. Empty for the first page."""
    if not request.page_token:
        return ""
    try:
        decoded = base64.urlsafe_b64decode(f"{request.page_token}==")
        if decoded.startswith(_PREFIX):
            return decoded.removeprefix(_PREFIX).decode()
    except ValueError:
        pass
    raise InvalidArgumentError("page_token is not the next_page_token of an earlier page.")


def page(by_name: Mapping[str, _Item], request: Request) -> tuple[list[_Item], str]:
    """One page of a small collection, and the next page's token."""
    after, count = position(request), size(request)
    names = sorted(name for name in by_name if name > after)
    return [by_name[name] for name in names[:count]], token(names[count - 1]) if names[count:] else ""
