"""Gives the code that works on containers its access to this host and its engine."""

import functools
import hmac
import json
import os
from pathlib import Path

from gpufleet_accelerators.children import Children
from gpufleet_accelerators.files import Files
from gpufleet_accelerators.machine import Machine
from gpufleet_accelerators.settings import Settings
from gpufleet_docker.engine import Engine
from gpufleet_docker.errors import EngineDownError
from gpufleet_rpc import state_files
from gpufleet_shim.devices.allocator import Allocator
from gpufleet_shim.runtimes.docker.host_paths import HostPaths
from gpufleet_shim.runtimes.docker.sent_binds import SentBinds
from gpufleet_shim.runtimes.shim_ids import ShimIds
from gpufleet_shim.uploads.store import UploadStore

_USUAL_SOCKET = "unix:///var/run/docker.sock"


class Host:
    """This host's allocator, files and Docker Engine."""

    def __init__(self, allocator: Allocator, settings: Settings, shim_id: str) -> None:
        self.allocator = allocator
        self.shim_ids = ShimIds(shim_id, settings.state_dir)
        self.folder = settings.state_dir / "containers"
        self._settings, self._root = settings, settings.root
        self.engine_url = engine_url(settings)
        self.paths = HostPaths(self.engine_url or "", self.folder / "pins")
        self.uploads = UploadStore(settings.state_dir / "uploads")
        self.binds = SentBinds(settings.state_dir, self.uploads, self.engine_url or "")
        # Nothing but a start shows this. An engine looks for the toolkit once, so it holds until a restart.
        self.lacks_nvidia_toolkit = False
        # Volumes are listed only when they may have changed.
        self.volumes_are_stale = True

    @functools.cached_property
    def engine(self) -> Engine:
        if not self.engine_url:
            raise EngineDownError(
                "This shim has a --root of its own and no --docker-host, so it runs no containers."
            )
        return Engine(self.engine_url)

    @property
    def has_docker(self) -> bool:
        """Whether an engine that does not answer can be expected back."""
        if self.engine_url != _USUAL_SOCKET:
            return bool(self.engine_url)
        return Path(_USUAL_SOCKET.removeprefix("unix://")).exists() or self.machine().has_tool("docker")

    def files(self) -> Files:
        return Files(self._root)

    def machine(self) -> Machine:
        return Machine(self._settings, Children())

    def for_engine(self, path: str) -> str:
        """Where the engine finds a path of the host. A real host's own /dev is a mount."""
        return path if os.path.ismount(self._root / "dev") else self.files().locate(path)

    def is_device(self, path: str) -> bool:
        try:
            return Path(self.files().locate(path)).is_char_device()
        except OSError:
            return False

    def node_group(self, path: str) -> int | None:
        """None if nothing is there."""
        try:
            return Path(self.files().locate(path)).stat().st_gid
        except OSError:
            return None

    def digest(self, value: object) -> str:
        """Tells values apart, and lets nobody who reads it test a guess at a secret in them."""
        return hmac.digest(self._salt, json.dumps(value, sort_keys=True).encode(), "sha256")[:10].hex()

    @functools.cached_property
    def _salt(self) -> bytes:
        return state_files.read_or_make_checked(
            self.folder / "salt",
            lambda: os.urandom(32),
            lambda salt: len(salt) == 32,
            "a deploy then recreates every container",
        )


def engine_url(settings: Settings) -> str | None:
    if settings.docker_host or not Files(settings.root).is_real:
        return settings.docker_host
    return os.environ.get("DOCKER_HOST") or _USUAL_SOCKET
