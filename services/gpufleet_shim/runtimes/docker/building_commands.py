"""Words a build for the `docker` program, with buildx or without.

No value of a request is in the command line, which is public, or in the environment, where an argument
named `LD_PRELOAD` or `DOCKER_HOST` would take the program over.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from urllib.parse import urlencode

from gpufleet.common.v1.build_pb2 import Build
from gpufleet_docker import transport
from gpufleet_docker.engine import Json
from gpufleet_docker.errors import EngineDownError
from gpufleet_rpc import lifecycle
from gpufleet_shim.runtimes.docker.building_program import Program, Workspace
from gpufleet_shim.runtimes.docker.building_rules import IMAGE_URL

_BUILD_CALL = re.compile(rb"POST /v[0-9.]+/build\?")
_DOWNLOADS = ("http://*", "https://*", "git://*")


@dataclass(frozen=True)
class Order:
    """A build in the host's terms: the `path` of a context is a folder of the shim's own."""

    build: Build
    tag: str
    platform: str
    # Whether the engine may fetch a URL for it.
    may_download: bool


def lacks(program: Program, build: Build) -> Iterator[str]:
    """The settings that the program would ignore or fail at."""
    others = build.additional_contexts.values()
    if not program.has_buildx and not all(one.service or one.url.startswith(IMAGE_URL) for one in others):
        yield "an additional context that is no image needs Docker 23 with buildx"
    if not program.has_buildx and build.context.url and build.dockerfile_inline:
        yield "`dockerfile_inline` with a URL needs Docker 23 with buildx"
    if set(build.entitlements) - _implied(build) and not program.takes_entitlements:
        yield "`entitlements` needs Docker 23 with buildx 0.17"
    if build.extra_hosts and not program.takes_extra_hosts:
        yield "`extra_hosts` needs buildx 0.25"


@contextlib.asynccontextmanager
async def arguments(program: Program, workspace: Workspace, order: Order) -> AsyncIterator[list[str]]:
    """Yields those of the program, which is to run within the block."""
    build = order.build
    secrets = {
        name: workspace.in_memory(f"secret-{number}", build.secrets[name])
        for number, name in enumerate(build.secrets)
    }
    dockerfile = build.dockerfile or "Dockerfile"
    if build.dockerfile_inline:
        (folder := workspace.folder / "dockerfile").mkdir()
        (folder / "Dockerfile").write_bytes(build.dockerfile_inline.encode())
        # The client has left out what is ignored, by whichever file applies.
        (folder / "Dockerfile.dockerignore").write_text("# Nothing.\n")
        dockerfile = str(folder / "Dockerfile")
    if program.has_buildx:
        yield _bake(program, workspace, order, dockerfile, secrets)
        return
    async with _adding_to_call(workspace, _query(order)):
        workspace.environment["DOCKER_BUILDKIT"] = "1"
        flags = [f"--secret=id={name},src={path}" for name, path in secrets.items()]
        context = build.context.url or build.context.path
        yield ["build", "--progress=plain", f"--file={dockerfile}", *flags, "--", context]


def _implied(build: Build) -> set[str]:
    return {"network.host"} if build.network == "host" else set()


def _bake(
    program: Program, workspace: Workspace, order: Order, dockerfile: str, secrets: dict[str, str]
) -> list[str]:
    """Writes a Compose file, as early versions of buildx take `network` from no other kind."""
    build = order.build
    is_inline = bool(build.context.url and build.dockerfile_inline)
    settings = {
        "context": build.context.url or build.context.path,
        **({"dockerfile_inline": build.dockerfile_inline} if is_inline else {"dockerfile": dockerfile}),
        "additional_contexts": {name: one.url or one.path for name, one in build.additional_contexts.items()},
        "args": dict(build.args),
        "labels": dict(build.labels),
        "target": build.target,
        "network": build.network,
        "extra_hosts": list(build.extra_hosts),
        "shm_size": build.shm_size_bytes,
        "ulimits": dict(map(_ulimit, build.ulimits)),
        "cache_from": list(build.cache_from),
        "secrets": list(secrets),
        "x-bake": {"pull": build.pull, "no-cache": build.no_cache}
        | ({"platforms": [order.platform]} if order.platform else {}),
    }
    service = {"image": order.tag, "build": {key: value for key, value in settings.items() if value}}
    document = {
        "services": {"image": service},
        "secrets": {name: {"file": secrets[name]} for name in secrets},
    }
    # YAML reads JSON, but for the pairs in which JSON writes the rarer characters.
    text = json.dumps(_uninterpolated(document), ensure_ascii=False)
    text = re.sub(r"[^ -~]", lambda character: f"\\U{ord(character[0]):08x}", text)
    workspace.environment |= {
        "BUILDX_BUILDER": "default",
        # An attestation would make each build's image a new one.
        "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
        "BUILDX_GIT_INFO": "0",
        "BUILDX_BAKE_ENTITLEMENTS_FS": "0",
    }
    if not order.may_download:
        rules = [{"action": "DENY", "selector": {"identifier": pattern}} for pattern in _DOWNLOADS]
        policy = workspace.in_memory("policy.json", json.dumps({"rules": rules}).encode())
        workspace.environment["EXPERIMENTAL_BUILDKIT_SOURCE_POLICY"] = policy
    flags = [f"--file={workspace.in_memory('compose.yaml', text.encode())}"]
    if program.takes_entitlements:
        for name in sorted({*build.entitlements, *_implied(build)}):
            flags += [f"--allow={name}", f"--set=image.entitlements={name}"]
    return ["buildx", "bake", "--progress=plain", *flags]


def _ulimit(written: str) -> tuple[str, Json]:
    name, _, limits = written.partition("=")
    soft, _, hard = limits.partition(":")
    return name, {"soft": int(soft), "hard": int(hard or soft)}


def _uninterpolated(value: object) -> object:
    if isinstance(value, dict):
        return {key: _uninterpolated(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_uninterpolated(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value


def _query(order: Order) -> bytes:
    build = order.build
    values = {
        "t": order.tag,
        "buildargs": json.dumps(dict(build.args)),
        "labels": json.dumps(dict(build.labels)),
        "cachefrom": json.dumps(list(build.cache_from)),
        "extrahosts": list(build.extra_hosts),
        "target": build.target,
        "networkmode": build.network,
        "platform": order.platform,
        "nocache": int(build.no_cache),
        "pull": int(build.pull),
    }
    return urlencode(values, doseq=True).encode()


@contextlib.asynccontextmanager
async def _adding_to_call(workspace: Workspace, query: bytes) -> AsyncIterator[None]:
    """Relays the program's connections, and adds to its call to build. The engine takes a key's first value.

    Without buildx the program reads no file of settings.
    """
    engine_url, path = workspace.environment["DOCKER_HOST"], f"{workspace.short_path}/engine.sock"
    relays: list[asyncio.Task[None]] = []

    async def send(reader: asyncio.StreamReader, engine: transport.Duplex) -> None:
        nonlocal query
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                if query and (call := _BUILD_CALL.match(data)):
                    data, query = call[0] + query + b"&" + data[call.end() :], b""
                await engine.write(data)
        engine.end_input()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EngineDownError, ConnectionError):
            async with transport.duplex(engine_url) as engine, lifecycle.in_background(send(reader, engine)):
                async for data in engine.chunks():
                    writer.write(data)
                    await writer.drain()

    server = await asyncio.start_unix_server(
        lambda reader, writer: relays.append(asyncio.create_task(relay(reader, writer))), path
    )
    workspace.environment["DOCKER_HOST"] = f"unix://{path}"
    try:
        yield
    finally:
        server.close()
        await lifecycle.cancel(*relays)
