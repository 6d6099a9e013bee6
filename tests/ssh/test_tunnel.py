import asyncio
import stat

import pytest

from gpufleet_rpc.errors import UnavailableError
from gpufleet_ssh import tunnel
from tests.support.sshd import stalled_port


@pytest.fixture
def key(tmp_path):
    return tmp_path / "state" / "tunnel.key"


@pytest.fixture
async def port():
    async def greet(_reader, writer):
        writer.write(b"hello")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]


async def failure(hops, port, key):
    with pytest.raises(UnavailableError) as raised:
        async with tunnel.opened(hops, port, key):
            pass
    return str(raised.value)


def test_the_key_is_private_and_made_once(key):
    public = tunnel.ensure_key(key)
    assert (public.split()[0], len(public.split()), tunnel.ensure_key(key)) == ("ssh-ed25519", 2, public)
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


@pytest.mark.parametrize("servers", [1, 2])
async def test_it_leads_to_the_port_and_leaves_nothing(sshd, key, port, servers):
    hops = [sshd(tunnel.ensure_key(key)).hop for _ in range(servers)]
    async with tunnel.opened(hops, port, key) as address:
        reader, writer = await asyncio.open_unix_connection(address.path)
        assert await reader.read() == b"hello"
        writer.close()
        assert stat.S_IMODE(address.path.parent.stat().st_mode) == 0o700
    assert not address.path.parent.exists()


async def test_each_failure_has_its_own_words(sshd, key, port, monkeypatch):
    public = tunnel.ensure_key(key)
    server, stranger, strict = sshd(public), sshd(), sshd(public, "AllowTcpForwarding=no")
    assert "refuses the inventory's SSH key" in await failure([stranger.hop], port, key)
    assert "forbids SSH forwarding" in await failure([strict.hop], port, key)
    assert "is forbidden" in await failure([strict.hop, server.hop], port, key)
    stranger.stop()
    assert "is closed" in await failure([stranger.hop], port, key)
    assert "Nothing answers" in await failure([server.hop, stranger.hop], port, key)
    assert "no shim listens" in await failure([server.hop], stranger.port, key)
    hop = server.hop
    server.change_host_key()
    assert "has changed" in await failure([hop], port, key)
    monkeypatch.setattr(tunnel, "OPENING_SECONDS", 0.2)
    with stalled_port() as hop.port:
        assert "did not answer in time" in await failure([hop], port, key)


async def test_applies_that_come_together_get_one_key(key):
    given = await asyncio.gather(*(asyncio.to_thread(tunnel.ensure_key, key) for _ in range(8)))
    assert set(given) == {tunnel.ensure_key(key)}
