"""Writes and reads the line that a user pastes to log in: `gpufleet login ADDRESS CODE`.

The code is the token, the certificates that the server is verified by, and a checksum, joined by dots.
"""

import base64
import re
import shlex
import ssl
import zlib
from collections.abc import Sequence

import click

from gpufleet import _target
from gpufleet._login import Login
from gpufleet.client import Client
from gpufleet_cli.output import remark
from gpufleet_rpc.addresses import Address, parse_address
from gpufleet_rpc.errors import InvalidArgumentError

MAX_LENGTH = 2**14
# More than this is a system's bundle, which the user has too.
_MOST_CERTIFICATES = 4
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def destination(client: Client, chosen: Address | None) -> Login:
    """Where a user is to log in, without their token. Ask before the token is made, as this may fail."""
    flags, keys = click.get_current_context().params, client.get_public_keys()
    own = _target.find(str(flags["server"] or ""), None, flags["state_dir"], flags["ca_cert"], insecure=False)
    address = chosen or (
        parse_address(keys.address) if own.address.is_local and keys.address else own.address
    )
    authority = keys.authority_certificate if keys.tls else ""
    if keys.own_certificate:
        authority = (
            own.trust.ca_cert.read_text(errors="replace") if own.trust.ca_cert else own.trust.pinned.decode()
        )
    return Login(str(address), "", authority, insecure=not (keys.tls or address.is_local))


def warn_about(login: Login, chosen: Address | None) -> None:
    if login.insecure:
        remark(
            "Warning: the inventory has no TLS, so that line verifies nothing, and may send the token openly."
        )
    elif not chosen and parse_address(login.server).is_local:
        remark(
            f"Warning: {login.server} works only on the inventory's own machine. For users elsewhere, have "
            "it listen on 0.0.0.0:7411."
        )


def write(login: Login, token: str) -> str:
    certificates = [ssl.PEM_cert_to_DER_cert(pem) for pem in _CERTIFICATE.findall(login.authority)]
    carried = certificates if len(certificates) <= _MOST_CERTIFICATES else []
    code = ".".join([token, *(base64.urlsafe_b64encode(der).decode().rstrip("=") for der in carried)])
    insecure = ["--insecure"] if login.insecure else []
    return shlex.join(["gpufleet", "login", *insecure, login.server, f"{code}.{_checksum(code)}"])


def read(words: Sequence[str], *, insecure: bool) -> Login:
    """Takes the whole line, or what follows `login`. Mail may have wrapped it. No error quotes it."""
    text = re.sub(r"^\W*gpufleet\s+login\s", "", " ".join(words)[:MAX_LENGTH])
    pieces = [piece.strip("'\"`") for piece in text.split()]
    server, *rest = [piece for piece in pieces if piece != "--insecure"] or [""]
    code, _, checksum = "".join(rest).rpartition(".")
    token, *carried = code.split(".")
    try:
        if not re.fullmatch(r"[\w-]+", token, re.ASCII) or checksum != _checksum(code):
            raise ValueError
        authority = "".join(ssl.DER_cert_to_PEM_cert(base64.urlsafe_b64decode(f"{one}==")) for one in carried)
        return Login(str(parse_address(server)), token, authority, insecure or "--insecure" in pieces)
    except (ValueError, InvalidArgumentError):
        raise InvalidArgumentError(
            "That is not a whole login line: it was cut short or changed. Paste all of "
            "`gpufleet login ADDRESS CODE`, as `gpufleet user add` printed it."
        ) from None


def _checksum(code: str) -> str:
    return f"{zlib.crc32(code.encode()):08x}"
