"""Runs the functions of `host.sh` on a host over SSH.

What the login shell sees is always the same fixed text.
"""

import asyncio
import functools
import re
import shlex
from importlib import resources

import asyncssh

from gpufleet.inventory.v1.ssh_pb2 import SshHop
from gpufleet_rpc.errors import FailedPreconditionError, UnavailableError
from gpufleet_ssh import failures
from gpufleet_ssh.routes import Server
from gpufleet_ssh.tunnel import key_text

QUICK_SECONDS = 20.0
_UPLOAD_SECONDS = 600.0
_MAX_OUTPUT_BYTES = 2**22
# Marked, as a login script may print too.
_FACT = re.compile(r"gpufleet:(\w+)=(.*)")


class Remote:
    """Calls `host.sh` and uploads files on one host."""

    def __init__(self, server: Server, connection: asyncssh.SSHClientConnection) -> None:
        self.server = server
        self.connection = connection
        # sshd allows few sessions at once, and many hosts may share a jump host.
        self.editing_keys = asyncio.Lock()
        self.key_line: str | None = None
        host_key = connection.get_server_host_key()
        self.hop = SshHop(
            hostname=server.hostname,
            port=server.port,
            user=server.user,
            host_key=key_text(host_key) if host_key else "",
        )

    async def call(self, function: str, *arguments: str, seconds: float = 0) -> dict[str, str]:
        """Returns the facts that the function said. A failure is raised in the host's own words."""
        script = f"{_functions()}\n{shlex.join([function, *arguments])} </dev/null 2>&1 && say done yes\n"
        output = await self._run("sh -s", script.encode(errors="replace"), seconds or QUICK_SECONDS)
        facts = dict(_FACT.findall(output))
        if "done" not in facts:
            raise FailedPreconditionError(facts.get("error") or _last_words(output))
        return facts

    async def upload(self, path: str, data: bytes) -> None:
        command = """sh -c 'IFS= read -r path && cat 2>&1 >"$path" && echo gpufleet:done=yes'"""
        output = await self._run(command, f"{path}\n".encode() + data, _UPLOAD_SECONDS)
        if not _FACT.search(output):
            raise FailedPreconditionError(_last_words(output))

    async def _run(self, command: str, given: bytes, seconds: float) -> str:
        output = b""
        with failures.explained(str(self.server)):
            try:
                async with asyncio.timeout(seconds):
                    process = await self.connection.create_process(
                        command, input=given, stderr=asyncssh.STDOUT, encoding=None
                    )
                    while chunk := await process.stdout.read(2**16):
                        output = (output + chunk)[-_MAX_OUTPUT_BYTES:]
                    await process.wait_closed()
            except asyncssh.ChannelOpenError:
                raise UnavailableError(f"{self.server} refused to run a command.") from None
            except TimeoutError:
                raise UnavailableError(
                    f"{self.server} let {self.server.user} in, but a command stalled for {seconds:g} s."
                ) from None
        return output.decode(errors="replace")


@functools.cache
def _functions() -> str:
    return resources.files(__package__).joinpath("host.sh").read_text()


def _last_words(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip() and not _FACT.match(line)]
    return f"A command failed on the host: {' '.join(lines[-3:])[-400:] or 'it printed nothing.'}"
