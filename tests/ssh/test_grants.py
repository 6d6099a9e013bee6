import asyncio
import subprocess

from gpufleet_ssh import grants, tunnel
from tests.support.needs import program
from tests.support.ports import free_address


async def test_many_applies_share_one_file(sshd, home, public_key, connect):
    host, key = sshd(public_key), tunnel.ensure_key(home / "tunnel")
    others = f"# café\n{public_key} me@laptop"
    host.authorized_keys.write_text(others)

    async def grant(number, target, **options):
        async with connect(host) as remote:
            return await grants.set_grant(remote, key, f"{number:012x}", target, **options)

    assert all(await asyncio.gather(*(grant(number, f"host-{number // 2}:22") for number in range(4))))
    assert not await grant(0, "host-0:22")
    assert not await grant(1, "elsewhere:22", overwrite=False)
    await grant(0, None)
    [line] = host.authorized_keys.read_text().removeprefix(f"{others}\n").splitlines()
    assert 'permitopen="host-0:22",permitopen="host-1:22" ' in line
    await asyncio.gather(*(grant(number, None) for number in range(4)))
    assert host.authorized_keys.read_text() == f"{others}\n"


async def test_real_ssh_can_do_nothing_else_with_the_key(sshd, home, public_key, connect):
    host, allowed = sshd(public_key, "Subsystem=sftp internal-sftp"), sshd()
    async with connect(host) as remote:
        await grants.set_grant(
            remote, tunnel.ensure_key(home / "tunnel"), "a" * 12, f"127.0.0.1:{allowed.port}"
        )

    def ssh(*flags, command=()):
        options = [
            f"UserKnownHostsFile={home}/.ssh/known_hosts",
            "IdentitiesOnly=yes",
            "ExitOnForwardFailure=yes",
        ]
        login = [
            "-F",
            "none",
            "-i",
            home / "tunnel",
            "-p",
            str(host.port),
            *(f"-o{each}" for each in options),
        ]
        arguments = [program("ssh"), *login, *flags, "127.0.0.1", *command]
        return subprocess.run(arguments, input="", capture_output=True, text=True, timeout=60)

    assert ssh("-W", f"127.0.0.1:{allowed.port}").stdout.startswith("SSH-2.0")
    assert "administratively prohibited" in ssh("-W", f"127.0.0.1:{host.port}").stderr
    assert (ssh(command=["touch", home / "proof"]).returncode, (home / "proof").exists()) == (1, False)
    assert ssh("-s", command=["sftp"]).returncode == 1
    assert "PTY allocation request failed" in ssh("-tt").stderr
    for listen in (free_address(), "NOWHERE:1", "nowhere:1"):
        assert "forwarding failed" in ssh("-R", f"{listen}:127.0.0.1:{allowed.port}").stderr
