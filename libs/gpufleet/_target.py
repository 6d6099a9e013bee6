"""Decides which inventory a client talks to, how it verifies that, and with which token."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gpufleet import _login
from gpufleet_rpc import defaults
from gpufleet_rpc.addresses import Address, UnixAddress, parse_address
from gpufleet_rpc.tls import Trust


@dataclass(frozen=True)
class Target:
    """An inventory, and how to call it."""

    address: Address
    trust: Trust
    # Empty stands for the admin token in the state folder.
    token: str = field(repr=False)
    token_is_the_logins: bool = False


def find(
    server: str | None,
    token: str | None,
    state_dir: Path,
    ca_cert: str | os.PathLike[str] | None,
    insecure: bool,
) -> Target:
    """What is given comes first, then the variables, then the login. A login is only for its own server."""
    server = server or os.environ.get("GPUFLEET_SERVER")
    token = os.environ.get("GPUFLEET_TOKEN") or None if token is None else token
    ca_cert = ca_cert or os.environ.get("GPUFLEET_CA_CERT")
    base = Path.cwd() if re.match("unix:[^/]", server or "") else None
    address = parse_address(server, base=base) if server else None
    lacks_nothing = address and token and (ca_cert or isinstance(address, UnixAddress))
    # The admin token in the state folder is not for a login's server.
    login = None if lacks_nothing or token == "" else _login.load()
    if login and address in (None, own_address := parse_address(login.server)):
        pinned = b"" if ca_cert else login.authority.encode()
        trust = Trust(state_dir, Path(ca_cert) if ca_cert else None, insecure or login.insecure, pinned)
        return Target(own_address, trust, token or login.token, token_is_the_logins=not token)
    trust = Trust(state_dir, Path(ca_cert) if ca_cert else None, insecure)
    return Target(address or parse_address(defaults.INVENTORY), trust, token or "")
