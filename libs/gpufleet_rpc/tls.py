"""Loads TLS certificates for servers and clients. They are issued elsewhere."""

import contextlib
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from gpufleet_rpc import defaults
from gpufleet_rpc.addresses import Address, TcpAddress
from gpufleet_rpc.errors import FailedPreconditionError

# The names in certificates. Nothing resolves them.
INVENTORY_NAME = "inventory.gpufleet.internal"
SHIM_NAME = "shim.gpufleet.internal"

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


@dataclass(frozen=True)
class ClientTls:
    """The authorities that a TLS client trusts, and its own certificate if it has one."""

    authorities: bytes | None
    # A certificate and its key, in one PEM.
    identity: bytes | None = None
    # What the server must prove, if not the name that was dialled.
    server_name: str | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authorities, self.identity, self.identity)


@dataclass(frozen=True)
class ServerTls:
    """A server's certificate, key and client authority.

    The files are reloaded when they change, so that a renewal needs no restart.
    """

    certificate: Path
    key: Path
    # With this, every client must show a certificate from it.
    client_authority: Path | None = None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            is_content = isinstance(error, ssl.SSLError)
            reason = (
                "they are not a PEM certificate and its unencrypted key" if is_content else error.strerror
            )
            raise FailedPreconditionError(
                f"Cannot use {self.certificate} and {self.key}: {reason}."
            ) from None
        if self.client_authority:
            _load_authority(context, self.client_authority)
        return context

    def for_grpc(self) -> grpc.ServerCredentials:
        watcher = _Watcher(self)

        def configuration() -> grpc.ServerCertificateConfiguration:
            certificate, key, *authority = watcher.contents
            return grpc.ssl_server_certificate_configuration([(key, certificate)], *authority)

        return grpc.dynamic_ssl_server_credentials(
            configuration(),
            lambda: configuration() if watcher.reload() else None,  # type: ignore[arg-type, return-value]
            require_client_authentication=self.client_authority is not None,
        )

    def for_http(self) -> ssl.SSLContext:
        watcher = _Watcher(self)

        def on_handshake(connection: ssl.SSLObject | ssl.SSLSocket, _name: object, _context: object) -> None:
            watcher.reload()
            connection.context = watcher.context

        context = self.context()
        context.sni_callback = on_handshake
        return context


class _Watcher:
    def __init__(self, files: ServerTls) -> None:
        self._files = files
        self.context = files.context()
        self.contents = self._read()

    def reload(self) -> bool:
        """Files that are half replaced do not fit together, and the old ones stay in use."""
        with contextlib.suppress(OSError, FailedPreconditionError):
            if (contents := self._read()) != self.contents:
                self.context, self.contents = self._files.context(), contents
                return True
        return False

    def _read(self) -> list[bytes]:
        paths = (self._files.certificate, self._files.key, self._files.client_authority)
        return [path.read_bytes() for path in paths if path]


@dataclass(frozen=True)
class Trust:
    """Decides whether a client uses TLS to reach the inventory, and which authorities it trusts."""

    state_dir: Path
    ca_cert: Path | None = None
    insecure: bool = False
    # In PEM, from a login. The server must then prove itself by it, on loopback too.
    pinned: bytes = b""

    def choose(self, address: Address) -> ClientTls | None:
        """Beyond loopback it is TLS or nothing. Where plain is allowed, it is what the server speaks."""
        if not isinstance(address, TcpAddress):
            return None
        if self.pinned:
            return ClientTls(self.pinned)
        if (address.is_local or self.insecure) and not _speaks_tls(address):
            return None
        return ClientTls(self._authorities())

    def _authorities(self) -> bytes | None:
        if self.ca_cert:
            return _load_authority(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), self.ca_cert)
        found: list[bytes] = []
        for path in (self.state_dir / defaults.AUTHORITY, ssl.get_default_verify_paths().cafile):
            with contextlib.suppress(OSError):
                found += [Path(path).read_bytes()] if path else []
        return b"\n".join(found) or None


def _load_authority(context: ssl.SSLContext, path: Path) -> bytes:
    try:
        context.load_verify_locations(path)
        return path.read_bytes()
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise FailedPreconditionError(f"Cannot use {path}: {reason}.") from None


def _speaks_tls(address: TcpAddress) -> bool:
    """A plain gRPC server greets with its settings. One with TLS hangs up, perhaps after an alert."""
    try:
        with socket.create_connection((address.host, address.port), timeout=2) as connection:
            connection.sendall(_HTTP2_PREFACE)
            return connection.recv(9)[:1] in (b"", b"\x15")
    except ConnectionResetError:
        return True
    except OSError:
        return False
