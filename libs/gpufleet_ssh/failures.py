"""Explains SSH connection failures, in words that stay the same from one attempt to the next."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import asyncssh

from gpufleet_rpc.errors import UnavailableError


@contextmanager
def explained(server: str) -> Iterator[None]:
    """For what can go wrong whoever connects. Keys are the caller's to explain."""
    try:
        yield
    except TimeoutError:
        raise UnavailableError(f"The SSH server at {server} did not answer in time.") from None
    except socket.gaierror:
        raise UnavailableError(f"The name of {server} does not resolve.") from None
    except asyncssh.ChannelOpenError as error:
        if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
            raise UnavailableError(
                f"SSH forwarding to {server} is forbidden. Set `AllowTcpForwarding yes` in sshd_config."
            ) from None
        raise UnavailableError(
            f"Nothing answers at {server}, as seen from the SSH server before it."
        ) from None
    except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError):
        raise UnavailableError(f"The SSH server at {server} closed the connection.") from None
    except asyncssh.Error as error:
        raise UnavailableError(f"SSH to {server} failed: {error.reason[:200]}.") from None
    except OSError as error:
        # With several addresses to a name, asyncio joins their errors into one that has no number.
        if error.errno == errno.ECONNREFUSED or f"[Errno {errno.ECONNREFUSED}]" in str(error):
            raise UnavailableError(
                f"The SSH port at {server} is closed. Check the port, and that sshd runs."
            ) from None
        reason = os.strerror(error.errno) if error.errno else "No route"
        raise UnavailableError(f"Cannot reach {server}: {reason}.") from None
