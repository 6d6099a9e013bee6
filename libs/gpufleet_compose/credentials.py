"""Reads the user's credentials for image registries from where `docker login` put them."""

import base64
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpufleet.common.v1.project_pb2 import RegistryCredential
from gpufleet_docker.images import HUB, registry_at, registry_of
from gpufleet_rpc.errors import FailedPreconditionError

HELPER_SECONDS = 10.0
# What Docker Hub's login is filed under.
_HUB_SERVER = "https://index.docker.io/v1/"


def for_images(images: Iterable[str]) -> list[RegistryCredential]:
    """A registry with no login is left out, and so is one whose helper fails: the image may be public."""
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    registries = sorted(set(map(registry_of, images)))
    try:
        config = json.loads(path.read_bytes().strip() or "{}")
        return [login for registry in registries if (login := _login(config, registry))]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        raise FailedPreconditionError(
            f"Cannot read the registry logins in {path}. Remove it, and run `docker login` again."
        ) from None


def _entry(section: Any, registry: str) -> Any:
    entries = (section or {}).items()
    return next((value for server, value in entries if registry_at(server) == registry), None)


def _login(config: Any, registry: str) -> RegistryCredential | None:
    helper = _entry(config.get("credHelpers"), registry)
    if helper := config.get("credsStore") if helper is None else helper:
        return _from_helper(helper, registry)
    entry = _entry(config.get("auths"), registry) or {}
    username, _, password = base64.b64decode(entry.get("auth", "")).decode().partition(":")
    login = RegistryCredential(
        registry=registry,
        username=username or entry.get("username", ""),
        password=password or entry.get("password", ""),
        identity_token=entry.get("identitytoken", ""),
    )
    return login if login.password or login.identity_token else None


def _from_helper(helper: str, registry: str) -> RegistryCredential | None:
    import subprocess

    if "/" in helper:
        raise ValueError
    try:
        answer = subprocess.run(
            [f"docker-credential-{helper}", "get"],
            input=(_HUB_SERVER if registry == HUB else registry).encode(),
            capture_output=True,
            timeout=HELPER_SECONDS,
            check=True,
        )
        found = json.loads(answer.stdout)
        username, secret = found["Username"], found["Secret"]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return None
    if username == "<token>":
        return RegistryCredential(registry=registry, identity_token=secret)
    return RegistryCredential(registry=registry, username=username, password=secret) if secret else None
