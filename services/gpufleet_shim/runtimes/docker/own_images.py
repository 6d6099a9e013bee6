"""Keeps the images that a user has built apart from everyone else's."""

import re

from gpufleet_docker import images
from gpufleet_rpc.errors import InvalidArgumentError, quoted
from gpufleet_shim.runtimes.docker import pulling
from gpufleet_shim.runtimes.docker.host import Host
from gpufleet_shim.runtimes.docker.pulling import Image

# No registry can have this name, so nothing is ever pulled over an image beneath it.
REGISTRY = "gpufleet.invalid"
# On each image that a shim has built. It tells for whom, in a form that only this shim can make.
LABEL = "gpufleet.built-for"
_ID = re.compile(r"(sha256:)?[0-9a-f]+")


def check_name(image: str) -> None:
    if images.registry_of(image).lower() == REGISTRY:
        raise InvalidArgumentError(
            f"{quoted(image)} is a name that gpufleet keeps for itself. Use the name that it was built with."
        )


class OwnImages:
    """The images of one user on one host. An admin has no name, and shares the engine's own tags."""

    def __init__(self, host: Host, user_name: str) -> None:
        self._host, self.user_name = host, user_name

    def secret(self, *purpose: str) -> str:
        """A word that differs for each user, and that nobody can guess."""
        return self._host.digest(["images", self.user_name, *purpose])

    @property
    def mark(self) -> str:
        """The value of `LABEL`."""
        return f"{'user' if self.user_name else 'admin'}-{self.secret('label')}"

    def tag(self, image: str) -> str:
        """What the engine calls the image that is built with this name."""
        if not self.user_name:
            return image
        repository, tag = images.split_tag(full := images.in_full(image))
        return f"{REGISTRY}/{self.secret('name', full)}/{repository.rpartition('/')[2]}:{tag}"

    async def built(self, image: str, platform: str = "") -> Image | None:
        if "@" in image:
            return None
        return await pulling.find(self._host.engine, self.tag(image), platform)

    async def find(self, image: str, platform: str = "") -> Image | None:
        """A user's own image comes before the host's."""
        if self.user_name and (own := await self.built(image, platform)):
            return own
        found = await pulling.find(self._host.engine, image, platform)
        return None if found and self._is_anothers(found) else found

    def _is_anothers(self, image: Image) -> bool:
        """The engine takes the first digits of an id for a name."""
        mark = (image.config.get("Labels") or {}).get(LABEL) or ""
        digits = image.name.removeprefix("sha256:")
        is_by_id = _ID.fullmatch(image.name) and image.id.removeprefix("sha256:").startswith(digits)
        return bool(self.user_name and is_by_id and mark.startswith("user-") and mark != self.mark)
