"""Puts the authority's certificate into a ConfigMap, by which the shims' pods verify the inventory.

Its arguments are the ConfigMap's name, and where this pod sees the ConfigMap's `ca.crt`.
"""

import sys
import time
from pathlib import Path

from lightkube import Client
from lightkube.resources.core_v1 import ConfigMap
from lightkube.types import PatchType

from gpufleet_rpc import defaults


def publish(config_map: str, published: Path) -> None:
    authority = defaults.state_dir() / defaults.AUTHORITY
    while not authority.exists():
        time.sleep(0.2)
    certificate = authority.read_text()
    # A failure here stops the inventory, which must be able to restart while the API server is down.
    if not published.exists() or published.read_text() != certificate:
        Client().patch(
            ConfigMap, config_map, {"data": {authority.name: certificate}}, patch_type=PatchType.MERGE
        )


if __name__ == "__main__":
    publish(sys.argv[1], Path(sys.argv[2]))
