"""The login line, and the file that it leaves."""

import json
import shlex
import stat
import textwrap
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import _target
from gpufleet._login import Login
from gpufleet.errors import InvalidArgumentError
from gpufleet_cli import login_line
from gpufleet_inventory.auth.authority import Authority
from gpufleet_rpc import defaults
from gpufleet_rpc.addresses import TcpAddress
from gpufleet_rpc.tls import ServerTls
from tests.support.ports import free_port
from tests.support.services import Services


@pytest.fixture
async def inventory(services):
    return await services.inventory(tls=True)


@pytest.fixture
def laptop(run, tmp_path):
    """Runs a command on a machine that knows nothing of the fleet."""
    own = {
        "GPUFLEET_SERVER": None,
        "GPUFLEET_STATE_DIR": str(tmp_path / "no"),
        "XDG_CONFIG_HOME": str(tmp_path),
    }

    async def invoke(*arguments, **options):
        return await run(*arguments, **own | options)

    invoke.file = tmp_path / "gpufleet/login.json"
    return invoke


async def invite(run, name="alice", *flags, **options):
    added = json.loads((await run("user", "add", name, *flags, "-o", "json", **options)).stdout)
    return shlex.split(added["login"])[1:], added["token"]


async def test_one_pasted_line_logs_in_and_flags_and_variables_still_win(services, run, laptop, tmp_path):
    line = (await run("user", "add", "alice")).stdout
    assert line.count("\n") == 1
    assert "as alice" in (await laptop(*shlex.split(line)[1:])).stdout
    assert stat.S_IMODE(laptop.file.stat().st_mode) == 0o600
    assert "alice" in (await laptop("whoami")).stdout
    _, bobs = await invite(run, "bob")
    assert "bob" in (await laptop("whoami", GPUFLEET_TOKEN=bobs)).stdout
    other = await Services(tmp_path / "other", services._stack).inventory()
    # With her token, it would say that the token is not valid.
    assert "no token" in (await laptop("whoami", "--server", other.address)).stdout
    assert (await laptop("logout")).stdout == "Logged out.\n"
    assert (laptop.file.exists(), (await laptop("logout")).stdout) == (False, "You were not logged in.\n")


@pytest.mark.parametrize("has_tls", [True, False])
async def test_another_server_at_that_address_never_gets_the_token(
    services, inventory, run, laptop, tmp_path, has_tls
):
    line, secret = await invite(run)
    await inventory.stop()
    impostor = await Services(tmp_path / "other", services._stack).inventory(inventory.address, tls=has_tls)
    refusal = await laptop(*line, status=1, GPUFLEET_STATE_DIR=str(impostor.state_dir))
    assert "not the server that your login line was made for" in refusal.stderr
    assert (secret in refusal.output, laptop.file.exists()) == (False, False)


async def test_a_bad_line_is_refused_and_not_repeated(run, laptop):
    await laptop(*(await invite(run))[0])
    kept = laptop.file.read_text()
    (_, server, code), secret = await invite(run, "bob", "--expires", "0.001s")
    for words, status, cause in [
        ([server, code], 1, "The token bob expired on"),
        ([server, code[:-20]], 2, "cut short or changed"),
        ([server, code.replace("A", "B")], 2, "cut short or changed"),
        ([code], 2, "not a whole login line"),
        ([code, server], 2, "not a whole login line"),
        ([server, f"--token={secret}"], 2, "not a whole login line"),
        ([], 2, "not a whole login line"),
    ]:
        refusal = await laptop("login", *words, status=status)
        assert (cause in refusal.stderr, secret in refusal.output) == (True, False), refusal.stderr
    assert laptop.file.read_text() == kept


async def test_a_file_that_others_can_read_or_that_is_damaged_is_refused(run, laptop):
    line, secret = await invite(run)
    await laptop(*line)
    laptop.file.chmod(0o644)
    refusal = await laptop("fleet", status=1)
    assert (f"chmod 600 {laptop.file}" in refusal.stderr, secret in refusal.output) == (True, False)
    await laptop(*line)
    laptop.file.write_text(laptop.file.read_text()[:-5])
    refusal = await laptop("fleet", status=1)
    assert ("Paste your login line again" in refusal.stderr, secret in refusal.output) == (True, False)


async def test_a_login_that_hides_the_admin_token_is_named_and_gets_no_admin_token(
    inventory, run, laptop, monkeypatch, tmp_path
):
    await laptop(*(await invite(run))[0])
    assert "logout" not in (await laptop("user", "list", status=1)).stderr
    refusal = await laptop("user", "list", status=1, GPUFLEET_STATE_DIR=str(inventory.state_dir))
    assert "`gpufleet logout`" in refusal.stderr
    await run("user", "rm", "alice")
    assert "`gpufleet logout`" in (await laptop("fleet", status=1)).stderr
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("GPUFLEET_SERVER", raising=False)
    found = [_target.find(None, token, tmp_path, None, insecure=False).address for token in (None, "")]
    assert list(map(str, found)) == [str(inventory.address), defaults.INVENTORY]


async def test_the_line_has_the_address_that_others_reach(services, inventory, run):
    await inventory.stop()
    port = free_port()
    await services.inventory(TcpAddress("0.0.0.0", port), tls=True, tls_names=("fleet.example.org",))
    here = {"GPUFLEET_SERVER": f"127.0.0.1:{port}"}
    assert (await invite(run, "a", **here))[0][1] == f"fleet.example.org:{port}"
    assert (await invite(run, "b", "--address", "lab:99", **here))[0][1] == "lab:99"


async def test_the_line_carries_the_authority_of_an_admins_own_certificate(
    services, inventory, run, laptop, tmp_path
):
    await inventory.stop()
    keys = Authority(tmp_path / "company", timedelta(days=1)).folder
    await services.inventory(inventory.address, tls=True, own_tls=ServerTls(*[keys / "server.pem"] * 2))
    line, _ = await invite(run, GPUFLEET_CA_CERT=str(keys / "ca.crt"))
    assert "as alice" in (await laptop(*line)).stdout


async def test_on_one_machine_without_tls_the_line_works_too(services, inventory, run, laptop):
    await inventory.stop()
    await services.inventory(inventory.address)
    added = await run("user", "add", "alice")
    assert "only on the inventory's own machine" in added.stderr
    assert "as alice" in (await laptop(*shlex.split(added.stdout)[1:])).stdout
    assert (
        "has no TLS" in (await run("token", "create", "t", "--user", "alice", "--address", "lab:99")).stderr
    )


def test_a_line_as_mail_and_chat_pass_it_on_is_the_same(tmp_path):
    login = Login(
        "[::1]:7411", "gpufleet_0a", Authority(tmp_path, timedelta(days=1)).pem.decode(), insecure=True
    )
    line = login_line.write(login, login.token)
    start, _, code = line.rpartition(" ")
    wrapped = "\r\n".join([start, *textwrap.wrap(code, 72)])
    for pasted in (f"$ {line}\n", f"\ufeff{line}\r\n", f"`{line}`", line.replace(" ", "\xa0"), wrapped):
        assert login_line.read([pasted], insecure=False) == login


@given(st.integers(0, 60), st.integers(0, 60), st.text(max_size=5))
def test_a_changed_line_never_gives_another_token(start, end, inserted):
    line = login_line.write(Login("fleet:7411", ""), "gpufleet_0123abcd")
    try:
        assert (
            login_line.read([line[:start] + inserted + line[end:]], insecure=False).token
            == "gpufleet_0123abcd"
        )
    except InvalidArgumentError as error:
        assert "0123" not in str(error)
