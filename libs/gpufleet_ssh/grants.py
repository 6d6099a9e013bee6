"""Manages the line in authorized_keys that lets the inventory's tunnel key in.

sshd reads only the first line that has a key, so one line holds every place that the key may forward to.
Its comment says which shim needs each, so that removing one host leaves the others theirs.
"""

import re

from gpufleet_rpc.errors import UnavailableError
from gpufleet_ssh.remote import Remote

# `port-forwarding` allows listening too, and there is no `permitlisten=none`. sshd lower-cases the host that
# a client asks for, so a name in capitals matches nothing.
_LIMITS = 'restrict,port-forwarding,command="exit 1",permitlisten="NOWHERE:1"'
_GRANT = re.compile(r" ([0-9a-f]{12})=([\w.:\[\]-]+)(?= |$)")
_ATTEMPTS = 50


def line_with(line: str, key: str, shim_id: str, target: str | None) -> str:
    """No `target` takes the shim's grant away. A line with no grant would allow every place, so it goes."""
    grants = dict(_GRANT.findall(line)) | {shim_id[:12]: target}
    kept = sorted((owner, place) for owner, place in grants.items() if place)
    permits = "".join(f',permitopen="{place}"' for place in sorted({place for _, place in kept}))
    owners = " ".join(f"{owner}={place}" for owner, place in kept)
    return f"{_LIMITS}{permits} {key} gpufleet-tunnel {owners}" if kept else ""


async def set_grant(
    remote: Remote, key: str, shim_id: str, target: str | None, *, overwrite: bool = True
) -> bool:
    """Returns whether the file changed. Without `overwrite`, a grant that the shim has already is kept."""
    async with remote.editing_keys:
        for _ in range(_ATTEMPTS):
            if remote.key_line is None:
                remote.key_line = (await remote.call("read_key_line", key))["key_line"]
            wanted = line_with(remote.key_line, key, shim_id, target)
            if wanted == remote.key_line or (not overwrite and f" {shim_id[:12]}=" in remote.key_line):
                return False
            is_stale = "stale" in await remote.call("write_key_line", key, remote.key_line, wanted)
            remote.key_line = None if is_stale else wanted
            if not is_stale:
                return True
    raise UnavailableError(f"authorized_keys on {remote.server} keeps changing. Apply again.")
