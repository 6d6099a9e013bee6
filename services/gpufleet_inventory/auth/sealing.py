"""Encrypts what a waiting job must keep secret: its environment, its registry logins and its files."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpufleet_inventory.auth.authority import Authority
from gpufleet_rpc.errors import FailedPreconditionError

_NONCE_BYTES = 12


class Sealer:
    """Its keys are derived from the authority's, which every replica and every backup has already."""

    def __init__(self, authority: Authority) -> None:
        self._cipher = AESGCM(authority.derived_key(b"gpufleet job specs"))
        self._digest_key = authority.derived_key(b"gpufleet job requests")

    def seal(self, data: bytes, label: str) -> bytes:
        """It opens only with the same label, so it cannot be moved to another submission."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, label.encode())

    def open(self, sealed: bytes, label: str) -> bytes:
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], label.encode())
        except (InvalidTag, ValueError):
            raise FailedPreconditionError(
                "Its command and environment cannot be decrypted with this keys/ca.key. Submit it again."
            ) from None

    def digest(self, data: bytes) -> bytes:
        """Tells requests apart, and lets nobody who reads it test a guess at a secret in them."""
        return hmac.digest(self._digest_key, data, "sha256")
