"""Reads where a service's image comes from: `image`, `build`, `platform` and `pull_policy`."""

import re
from collections.abc import Iterator

from gpufleet.common.v1 import project_pb2
from gpufleet.common.v1.build_pb2 import Build, BuildContext
from gpufleet_compose import limits, units
from gpufleet_compose.context import Context
from gpufleet_compose.environment import resolved
from gpufleet_compose.networking import extra_hosts
from gpufleet_compose.resources import labels
from gpufleet_compose.secrets import build_secrets
from gpufleet_compose.values import (
    Fields,
    Json,
    Table,
    choice,
    declared,
    entries,
    fields,
    flag,
    items,
    key_place,
    matching,
    part,
    shown,
    spelt,
    texts,
    translate,
)
from gpufleet_documents import Node

_IMAGE = matching(r"[\w\[][\w.:/@\[\]-]{0,500}(?<![:/@])", "an image such as vllm/vllm-openai:latest")
_PLATFORM = matching(r"[\w./-]*", "a platform such as linux/amd64")
# A host does not record when it pulled, and a pull at every deploy is at least as fresh as these ask.
_PERIODIC = re.compile(r"refresh|daily|weekly|every_([0-9]+[wdhms])+")
_PULL_POLICY = choice(
    {
        "always": project_pb2.PULL_POLICY_ALWAYS,
        "never": project_pb2.PULL_POLICY_NEVER,
        "missing": project_pb2.PULL_POLICY_MISSING,
        "if_not_present": project_pb2.PULL_POLICY_MISSING,
        "build": project_pb2.PULL_POLICY_BUILD,
    }
)
_URL = re.compile(r"[a-z][a-z0-9+-]*://|git@|github\.com/")
_SERVICE = "service:"
_BUILD: Table = {
    "dockerfile": ("dockerfile", spelt),
    "dockerfile_inline": ("dockerfile_inline", spelt),
    "target": ("target", spelt),
    "labels": ("labels", labels),
    "tags": ("tags", lambda node: list(dict.fromkeys(map(_IMAGE, items(node))))),
    "cache_from": ("cache_from", texts),
    "cache_to": ("cache_to", texts),
    "no_cache": ("no_cache", flag),
    "pull": ("pull", flag),
    "network": ("network", spelt),
    "extra_hosts": ("extra_hosts", extra_hosts),
    "shm_size": ("shm_size_bytes", units.size),
    "ulimits": (
        "ulimits",
        lambda node: ["{Name}={Soft}:{Hard}".format(**one) for one in limits.ulimits(node)],
    ),
    "entitlements": ("entitlements", texts),
}
_UNREAD = {
    **dict.fromkeys(("provenance", "sbom"), "The image is not pushed, so it gets no attestation."),
    "isolation": "It is for Windows.",
}
KEYS = (
    *_BUILD,
    *_UNREAD,
    *("context", "args", "secrets", "additional_contexts", "platforms", "privileged", "no_cache_filter"),
)
REFUSED = {
    "ssh": "The image is built on a host, which cannot reach your SSH agent. "
    "Pass a key or a token under `secrets`, and read it with `RUN --mount=type=secret`."
}


def image_fields(default_name: str, service: Fields, top_level: Fields, context: Context) -> Json:
    """The fields of a `Service` that say which image it runs."""
    is_named = "image" in service and bool(spelt(service["image"]) or "build" not in service)
    found: Json = {
        "image": _IMAGE(service["image"]) if is_named else default_name.lower(),
        "platform": _PLATFORM(service["platform"]) if "platform" in service else "",
        "pull_policy": _pull_policy(service, is_named),
    }
    if "build" in service:
        given = fields(service["build"], KEYS, REFUSED)
        found["build"] = _build(given, top_level, context)
        found["platform"] = _platform(found["platform"], given.get("platforms"))
    return found


def base_services(service: Fields) -> Iterator[Node]:
    """The names of the services whose images its build reads."""
    for node in entries(entries(service.get("build")).get("additional_contexts")).values():
        if spelt(node).startswith(_SERVICE):
            yield part(node, spelt(node).removeprefix(_SERVICE))


def _pull_policy(service: Fields, is_named: bool) -> project_pb2.PullPolicy.ValueType:
    policy = project_pb2.PULL_POLICY_UNSPECIFIED
    if node := service.get("pull_policy"):
        policy = project_pb2.PULL_POLICY_ALWAYS if _PERIODIC.fullmatch(spelt(node)) else _PULL_POLICY(node)
    if policy == project_pb2.PULL_POLICY_BUILD:
        return policy if "build" in service else project_pb2.PULL_POLICY_NEVER
    # A registry's image that happens to have the default name is a stranger's.
    return policy if is_named else project_pb2.PULL_POLICY_NEVER


def _platform(chosen: str, node: Node | None) -> str:
    """Only the image that will run is built. Of several platforms, that is the host's own."""
    platforms = list(dict.fromkeys(map(_PLATFORM, items(node))))
    if node and chosen and platforms and chosen not in platforms:
        raise key_place(node).error("`platforms` lacks the service's `platform`. Add it.")
    return chosen or (platforms[0] if len(platforms) == 1 else "")


def _build(given: Fields, top_level: Fields, context: Context) -> Build:
    arguments = resolved(given.get("args"), context)
    build = Build(
        context=_context(given["context"], context),
        args={name: value for name, value in arguments.items() if value is not None},
        secrets=build_secrets(given.get("secrets"), top_level, context),
        additional_contexts={
            name: _additional_context(node, entries(top_level["services"]), context)
            for name, node in entries(given.get("additional_contexts")).items()
        },
        **translate(given, _BUILD),
    )
    if build.dockerfile and build.dockerfile_inline:
        raise key_place(given["dockerfile"]).error(
            "`dockerfile` cannot go with `dockerfile_inline`. Keep one."
        )
    if build.dockerfile == "Dockerfile":
        build.ClearField("dockerfile")
    if "privileged" in given and flag(given["privileged"]) and "security.insecure" not in build.entitlements:
        build.entitlements.append("security.insecure")
    if (stages := given.get("no_cache_filter")) and stages.value:
        context.warn(key_place(stages), "No stage is taken from the cache, whether this names it or not.")
        build.no_cache = True
    context.warn_of_unread(given, _UNREAD)
    return build


def _context(node: Node, context: Context) -> BuildContext:
    if spelt(node).startswith("oci-layout://"):
        raise node.place.error("An OCI layout cannot be sent. Push it, and name it with docker-image://.")
    return (
        BuildContext(url=spelt(node))
        if _URL.match(spelt(node))
        else BuildContext(path=str(context.path(node)))
    )


def _additional_context(node: Node, services: Fields, context: Context) -> BuildContext:
    if not spelt(node).startswith(_SERVICE):
        return _context(node, context)
    name = declared(part(node, spelt(node).removeprefix(_SERVICE)), "service", services)
    if "build" not in entries(services[name]):
        raise node.place.error(f"{shown(node)} has no `build`. Name its image with docker-image://.")
    return BuildContext(service=name)
