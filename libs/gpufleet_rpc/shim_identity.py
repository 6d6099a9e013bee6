"""Stores a shim's id, and the key and certificates that it has after joining an inventory."""

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpufleet_rpc import state_files
from gpufleet_rpc.errors import FailedPreconditionError, InvalidArgumentError
from gpufleet_rpc.tls import ServerTls

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class ShimIdentity:
    """The id, key and certificates in one shim's state folder."""

    state_dir: Path

    @property
    def tls(self) -> ServerTls:
        return ServerTls(*(self.state_dir / name for name in ("shim.crt", "shim.key", "shim-authority.crt")))

    @property
    def has_joined(self) -> bool:
        return self.tls.certificate.exists()

    def shim_id(self) -> str:
        """The machine's id goes in, so that clones of one disk image differ."""
        seed = state_files.read_or_make_checked(
            self.state_dir / "shim.id",
            lambda: os.urandom(16).hex().encode(),
            re.compile(rb"[0-9a-f]{32}").fullmatch,
            "the shim then gets a new id, and takes its containers for someone else's",
        )
        with contextlib.suppress(OSError):
            seed += Path("/etc/machine-id").read_bytes()
        return hashlib.sha256(seed).hexdigest()[:32]

    def complete_join(self, text: str) -> None:
        """Takes the shim's certificate and then the authority's."""
        certificates = _CERTIFICATE.findall(text)
        if len(certificates) != 2:
            raise FailedPreconditionError(
                "That is not what `gpufleet host join` prints: two PEM certificates."
            )
        if not self.tls.key.exists():
            raise FailedPreconditionError(f"{self.state_dir} has no key. Start with `gpufleet join request`.")
        self._install(*certificates)

    def renew(self, text: str) -> None:
        if not _CERTIFICATE.fullmatch(text.strip()):
            raise InvalidArgumentError("That is not one PEM certificate.")
        self._install(text.strip())

    def _install(self, certificate: str, authority: str | None = None) -> None:
        files = self.tls
        assert files.client_authority
        trial = self.state_dir / "shim.crt.trial"
        try:
            state_files.write_durably(trial, f"{certificate}\n{authority or ''}\n".encode())
            try:
                ServerTls(trial, files.key).context()
            except FailedPreconditionError:
                raise FailedPreconditionError(
                    "The certificate is damaged, or is for another host's key."
                ) from None
            finally:
                trial.unlink()
            if authority:
                state_files.write_durably(files.client_authority, f"{authority}\n".encode())
            state_files.write_durably(files.certificate, f"{certificate}\n".encode())
        except OSError as error:
            raise FailedPreconditionError(f"Cannot write to {self.state_dir}: {error.strerror}.") from None
