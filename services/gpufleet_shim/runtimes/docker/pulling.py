"""Pulls an image, and finds one that the host has."""

import re
import time
from dataclasses import dataclass

from gpufleet.common.v1.project_pb2 import Progress, Project, Pull, Service
from gpufleet_docker import images
from gpufleet_docker.engine import Engine, Json
from gpufleet_docker.errors import EngineRefusalError
from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_rpc.progress import ProgressStream
from gpufleet_shim.runtimes.docker import reach

_PROGRESS_SECONDS = 0.2
# The engine tells these apart only in words. None of them can be part of an image's name.
_UNAVAILABLE = re.compile(
    r"(dial|read|write|proxyconnect) (tcp|udp)|connection (reset|refused)|no such host|is unreachable"
    r"|(i/o|handshake) timeout|Timeout exceeded"
    r"|deadline exceeded| EOF\b|toomanyrequests: |HTTP (429|5\d\d) | (429|5\d\d) [A-Z]|status: 5\d\d"
)


class RegistryUnavailableError(FailedPreconditionError):
    """A registry cannot be reached, has failed or limits its rate, so it may have the image all the same."""


@dataclass(frozen=True)
class Image:
    """An image that the host has."""

    id: str
    # The defaults of its containers. Only this folder reads them.
    config: Json
    # What the engine knows it by. That is not what a user wrote, if they built it.
    name: str = ""

    @property
    def variables(self) -> dict[str, str]:
        return reach.variables(self.config)


async def find(engine: Engine, name: str, platform: str = "") -> Image | None:
    inspected = await engine.find(f"/images/{name}/json")
    return _image(inspected, name) if inspected and _is_for(inspected, platform) else None


async def pull(
    engine: Engine, project: Project, service: Service, progress: ProgressStream[Progress]
) -> Image:
    layers: dict[str, tuple[int, int]] = {}

    def tell(done: bool) -> None:
        arrived, total = (sum(layer[part] for layer in layers.values()) for part in (0, 1))
        state = Pull(image=service.image, done_bytes=total if done else arrived, total_bytes=total, done=done)
        progress.send(Progress(pull=state))

    tell(done=False)
    told = 0.0
    try:
        async for line in engine.pull(service.image, service.platform, _login(project, service.image)):
            layer, detail = line.get("id", ""), line.get("progressDetail") or {}
            if line.get("status") == "Downloading":
                arrived = max(detail.get("current", 0), 0)
                layers[layer] = arrived, max(detail.get("total", 0), arrived)
            elif line.get("status") == "Download complete" and layer in layers:
                layers[layer] = layers[layer][1], layers[layer][1]
            else:
                continue
            if time.monotonic() - told > _PROGRESS_SECONDS:
                tell(done=False)
                told = time.monotonic()
    except EngineRefusalError as error:
        if _UNAVAILABLE.search(error.reason):
            raise RegistryUnavailableError(
                f"Cannot pull {service.image}, as its registry is out of reach or out of service. {error}"
            ) from None
        raise FailedPreconditionError(
            f"Cannot pull {service.image}. Check its name and your registry login. {error}"
        ) from None
    image: Json = await engine.call("GET", f"/images/{service.image}/json")
    tell(done=True)
    return _image(image, service.image)


def _image(inspected: Json, name: str) -> Image:
    return Image(inspected["Id"], inspected.get("Config") or {}, name)


def _is_for(image: Json, platform: str) -> bool:
    architecture = platform.split("/")[1] if "/" in platform else ""
    usual_name = {"x86_64": "amd64", "aarch64": "arm64"}.get(architecture, architecture)
    return usual_name in ("", image.get("Architecture"))


def _login(project: Project, image: str) -> Json | None:
    for credential in project.credentials:
        if credential.registry == images.registry_of(image):
            return {
                "serveraddress": credential.registry,
                "username": credential.username,
                "password": credential.password,
                "identitytoken": credential.identity_token,
            }
    return None
