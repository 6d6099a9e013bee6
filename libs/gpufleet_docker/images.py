"""Validates image references, and splits them into registry, name and tag."""

import re

HUB = "docker.io"
_HUB_ALIASES = (f"index.{HUB}", f"registry-1.{HUB}")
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


def in_full(image: str) -> str:
    """The one spelling of all that name this image, such as `docker.io/library/ubuntu:latest`."""
    repository, tag = split_tag(image)
    registry = registry_of(image)
    path = repository.partition("/")[2] if _names_registry(image) else repository
    library = "library/" if registry == HUB and "/" not in path else ""
    return f"{registry}/{library}{path}{'@' if '@' in image else ':'}{tag}"


def registry_of(image: str) -> str:
    return registry_at(image.partition("/")[0]) if _names_registry(image) else HUB


def registry_at(server: str) -> str:
    """From a host or a URL, as `docker login` takes them."""
    host = server.split("://")[-1].partition("/")[0]
    return HUB if host in _HUB_ALIASES else host


def _names_registry(image: str) -> bool:
    first, slash, _ = image.partition("/")
    return bool(slash and (first == "localhost" or re.search(r"[.:A-Z]", first)))
