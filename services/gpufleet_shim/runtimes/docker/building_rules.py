"""Refuses a build that is malformed or that would reach into the host, and what a user's may not have."""

import re
from collections.abc import Iterable, Iterator

from gpufleet.common.v1.build_pb2 import Build, BuildContext
from gpufleet.common.v1.project_pb2 import Service
from gpufleet_docker import images
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError, PermissionDeniedError, quoted
from gpufleet_shim.runtimes.docker import building_dockerfile, labels, own_images

IMAGE_URL = "docker-image://"
MOST_NAMES = 100
_WORD = r"\w[\w.-]*"
_PART = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"
_TAG = rf"[A-Za-z0-9.-]+(:[0-9]+)?(/{_PART})+:\w[\w.-]{{0,127}}"
_URL = r"((https?|git|ssh)://|git@|github\.com/)\w[!-~]*"
_FRONTEND = "docker/dockerfile"
_SYNTAX = re.compile(r"^([^\S\n]*(?:#|//)[^\S\n]*syntax[^\S\n]*=)(.*)", re.IGNORECASE | re.MULTILINE)
_HARMLESS_ARGS = ("BUILDKIT_INLINE_CACHE", "BUILDKIT_CONTEXT_KEEP_GIT_DIR", "BUILDKIT_DOCKERFILE_CHECK")
_CONTINUATION = re.compile(r"[\\`][ \t\r]*\n(?:[ \t\r]*(?:#.*)?\n)*")
_ADD = re.compile(
    r"^[^\S\n]*(?:ONBUILD[^\S\n]+)?ADD(?:[^\S\n]+--\S+)*[^\S\n](.*)", re.IGNORECASE | re.MULTILINE
)


def contexts_of(build: Build) -> list[BuildContext]:
    return [build.context, *build.additional_contexts.values()]


def dockerfile_of(build: Build) -> str:
    return build.dockerfile_inline.lstrip("\ufeff")


def check(service: Service, user_name: str) -> None:
    """An admin has no name."""
    for context in contexts_of(service.build):
        if context.upload.refusal:
            raise FailedPreconditionError(f"{service.name} cannot be built. {context.upload.refusal}")
    if fault := next(_faults(service), None):
        raise InvalidArgumentError(f"In the build of {service.name}, {fault}.")
    bases = building_dockerfile.bases(dockerfile_of(service.build), service.build.args)
    named = [context.url.removeprefix(IMAGE_URL) for context in contexts_of(service.build)]
    if len(bases) + len(named) + len(service.build.tags) > MOST_NAMES:
        raise InvalidArgumentError(
            f"The build of {service.name} has more than {MOST_NAMES} tags, contexts and base images."
        )
    for name in (service.image, *service.build.tags, *bases, *named):
        own_images.check_name(name)
    if user_name and (refused := next(_for_admins(service.build), None)):
        raise PermissionDeniedError(f"In the build of {service.name}, only an admin may {refused}.")


def with_current_frontend(dockerfile: str) -> str:
    """For a user's. An early frontend would ignore the arguments that keep their caches apart."""

    def current(directive: re.Match[str]) -> str:
        is_labs = re.search("labs|experimental", directive[2])
        return f"{directive[1]}{_FRONTEND}:1{'-labs' if is_labs else ''}"

    return _SYNTAX.sub(current, dockerfile)


def usable_caches(build: Build, user_name: str) -> list[str]:
    """The images of `cache_from`. What a cache holds is taken on trust, and then serves others' builds."""
    named = (re.sub(r"^type=registry,ref=", "", cache) for cache in build.cache_from)
    return [] if user_name else [name for name in named if images.is_valid(name)]


def _faults(service: Service) -> Iterator[str]:
    build = service.build
    for name in (service.image, *build.tags):
        if not (images.is_valid(name) and re.fullmatch(_TAG, images.in_full(name), re.ASCII)):
            yield f"{quoted(name)} is no name for a new image. Use lower-case letters and no digest"
    yield from _unlike("stage", rf"({_WORD})?", [build.target])
    yield from _unlike("platform", r"(\w[\w./-]*)?", [service.platform])
    yield from _unlike("network that a build can use", "|default|none|host", [build.network])
    yield from _unlike("entitlement", r"network\.host|security\.insecure", build.entitlements)
    yield from _unlike("host and address", rf"{_WORD}:(host-gateway|[][0-9a-fA-F:.]+)", build.extra_hosts)
    yield from _unlike("ulimit", r"[a-z]+=-?[0-9]{1,18}(:-?[0-9]{1,18})?", build.ulimits)
    yield from _unlike("name for an argument", r"[!-<>-~]{1,255}", build.args)
    yield from _unlike("name for a label", r"[^=\0]{1,255}", build.labels)
    yield from _unlike("id for a secret", _WORD, build.secrets)
    yield from _unlike("name for a context", r"\w[\w./:@-]*", build.additional_contexts)
    yield from (f"the label {quoted(name)} is gpufleet's to set" for name in reserved(build.labels))
    yield from (
        f"the argument {name} holds a null character" for name in build.args if "\0" in build.args[name]
    )
    for context in contexts_of(build):
        is_image = context.url.startswith(IMAGE_URL) and images.is_valid(context.url.removeprefix(IMAGE_URL))
        if context.url and not is_image:
            # The URL may hold a password.
            if not re.fullmatch(_URL, context.url):
                yield "a context's URL is not that of a Git repository, an archive or an image"
        elif not (is_image or context.service or context.upload.id) or context.upload.is_file:
            yield "a context is no folder that the client has read"
    if build.context.service or build.context.url.startswith(IMAGE_URL):
        yield "only an additional context can be an image"
    if not (build.context.url or build.dockerfile_inline):
        yield "the Dockerfile is empty, or was not sent"
    if not build.dockerfile_inline and not re.fullmatch(r"(?!.*\.\.)([\w.][\w./ -]*)?", build.dockerfile):
        yield f"the Dockerfile {quoted(build.dockerfile)} is not within its context"


def reserved(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(labels.PREFIX)]


def _unlike(what: str, pattern: str, values: Iterable[str]) -> Iterator[str]:
    return (f"{quoted(one)} is no {what}" for one in values if not re.fullmatch(pattern, one, re.ASCII))


def _for_admins(build: Build) -> Iterator[str]:
    if build.network == "host":
        yield "use the host's network. Leave `network` out"
    yield from (f"have the entitlement {name}" for name in build.entitlements)
    yield from (
        f"raise the ulimit {limit}" for limit in build.ulimits if limit.startswith(("nice", "rtprio"))
    )
    for name in build.args:
        if name.startswith("BUILDKIT_") and name not in _HARMLESS_ARGS:
            yield f"set {name}"
    if any(context.url and not context.url.startswith(IMAGE_URL) for context in contexts_of(build)):
        yield "build from a URL, which Docker fetches on the host's network. Clone it, and name that folder"
    dockerfile = dockerfile_of(build)
    # A context can stand in for the frontend's image, and a file of JSON can name a frontend too.
    frontends = [name for name in build.additional_contexts if _is_frontend(name)]
    frontends += [
        named.strip() for _, named in _SYNTAX.findall(dockerfile) if not _is_frontend(named.strip())
    ]
    frontends += re.findall(r"\A\s*(?:#!.*\n\s*)?(\{)", dockerfile)
    if frontends:
        yield f"choose the frontend, as {quoted(frontends[0])} does. Write `# syntax={_FRONTEND}:1`"
    for added in _ADD.findall(_CONTINUATION.sub("", dockerfile)):
        sources = re.sub(r"""["'\[\],]""", " ", added).split()[:-1]
        if any(map(_may_be_url, sources)):
            yield (
                "ADD what is or may be a URL, which Docker fetches on the host's network. "
                "Use COPY for a file, or fetch it in a RUN step"
            )


def _may_be_url(source: str) -> bool:
    start, variable, _ = re.sub(r"[\\`]", "", source).partition("$")
    is_open = bool(variable) and any(scheme.startswith(start) for scheme in ("http", "https", "git@", "ssh"))
    return is_open or ":" in source or "\\u" in source


def _is_frontend(name: str) -> bool:
    return images.is_valid(name) and images.split_tag(images.in_full(name))[0] == f"{images.HUB}/{_FRONTEND}"
