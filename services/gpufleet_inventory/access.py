"""Who may do what in the inventory."""

import hmac
import secrets
from pathlib import Path

from gpufleet_rpc import defaults, state_files
from gpufleet_rpc.errors import FailedPreconditionError, UnauthenticatedError
from gpufleet_rpc.handlers import Call


class Access:
    def __init__(self, state_dir: Path) -> None:
        self._admin_token = _admin_token(state_dir / defaults.ADMIN_TOKEN)

    def guard(self, call: Call) -> None:
        offered = call.metadata.get("authorization")
        if offered is None:
            if call.is_write:
                raise UnauthenticatedError(
                    "This needs the admin token, from the file admin.token in the inventory's state folder. "
                    "Set GPUFLEET_TOKEN, or send the header `Authorization: Bearer TOKEN`."
                )
            return
        scheme, _, token = str(offered).partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._admin_token):
            raise UnauthenticatedError("The token is not valid for this inventory.")


def _admin_token(path: Path) -> bytes:
    state_files.make_folder(path.parent)
    try:
        if not path.exists():
            state_files.write_durably(path, f"gpufleet_{secrets.token_hex(24)}\n".encode())
        token = path.read_bytes().strip()
    except OSError as error:
        raise FailedPreconditionError(f"Cannot use the admin token {path}: {error.strerror}.") from None
    if not token:
        raise FailedPreconditionError(f"{path} is empty. Delete it, and a new admin token will be made.")
    return token
