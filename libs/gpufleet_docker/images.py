"""The names of images."""

import re

_HUB = "docker.io"
_NAME = re.compile(r"[\w\[][\w.:\[\]-]*(/\w[\w.-]*)*(:\w[\w.-]*)?(@\w+:\w+)?", re.ASCII)


def is_valid(image: str) -> bool:
    """Enough to make it safe in a path. The engine knows the finer rules."""
    return len(image) <= 512 and bool(_NAME.fullmatch(image))


def split_tag(image: str) -> tuple[str, str]:
    """The repository, and the digest or tag. That is never empty, which would pull every tag."""
    named, _, digest = image.partition("@")
    repository, colon, tag = named.rpartition(":")
    if not colon or "/" in tag:
        repository, tag = named, "latest"
    return repository, digest or tag


def registry_of(image: str) -> str:
    host, slash, _ = image.partition("/")
    is_host = slash and ("." in host or ":" in host or host == "localhost")
    return host if is_host and host != f"index.{_HUB}" else _HUB
