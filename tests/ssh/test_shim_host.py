import shutil
import sys
import zipfile

import pytest

from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_rpc.shim_identity import ShimIdentity
from gpufleet_sim.tree import Tree
from gpufleet_ssh import builds, wheels
from gpufleet_ssh.shim_host import ShimHost
from tests.support.installs import BASE

# Enough of a build for an install to succeed, with no dependency to unpack.
EMPTY_MODULES = dict.fromkeys(["gpufleet_cli/commands/serve.py", "gpufleet_shim/app.py"], b"")


@pytest.fixture
def tools(tmp_path):
    """A PATH with the usual programs and no Python."""
    tree = Tree(tmp_path / "tools")
    for name in ("sh", "mkdir", "mktemp", "seq", "cat", "rm", "chmod", "grep", "tail", "flock"):
        (tree.root / name).symlink_to(shutil.which(name))
    return tree


async def test_a_host_without_a_new_python_is_told_how(sshd, public_key, connect, tools):
    tools.add_tool("python3", "exit 1")
    async with connect(sshd(public_key, PATH=tools.root)) as remote:
        with pytest.raises(FailedPreconditionError, match=r"no Python 3\.11 or newer.*apt install"):
            await ShimHost(remote).install(builds.this_build(), None)


async def test_a_python_without_pip_is_sent_one(sshd, public_key, connect, tools, tmp_path):
    python = sys.executable
    tools.add_tool(
        "python3.13", f'[ "$2" = - ] && echo "$({python} "$@")\ngpufleet:pip=" || exec {python} "$@"'
    )
    whole = builds.this_build()
    about = {
        path: data.partition(b"Requires")[0] for path, data in whole.files.items() if "dist-info" in path
    }
    host = sshd(public_key, PATH=tools.root, HOME=tmp_path / "it's $HOME")
    async with connect(host) as remote:
        await ShimHost(remote).install(builds.Build(whole.version, about | EMPTY_MODULES), tmp_path)
    base = tmp_path / "it's $HOME" / BASE
    assert (len(list(base.glob("builds/*/ready"))), list(base.glob("incoming*"))) == (1, [])


async def test_the_probe_knows_the_shim_and_a_shared_home(sshd, public_key, connect):
    host = sshd(public_key)
    shim_id = ShimIdentity(host.home / ".local/state/gpufleet").shim_id()
    async with connect(host) as remote:
        assert (await ShimHost(remote).probe("key")).shim_id == shim_id
        (host.home / BASE).mkdir(parents=True)
        (host.home / BASE / "machine").write_text("another\n")
        found = await ShimHost(remote).probe("key")
    assert (found.shim_id, found.folder.startswith(f"{host.home / BASE}-")) == ("", True)


def test_only_the_wheels_that_fit_are_sent(tmp_path):
    required = {
        "grpcio-2-cp311-abi3-linux_aarch64": "Typing_Extensions~=4.1\nRequires-Dist: big; extra == 'x'",
        "grpcio-2-cp311-abi3-linux_x86_64": "",
        "typing_extensions-4-py3-none-any": "",
        "big-2-py3-none-any": "",
    }
    for name, text in required.items():
        with zipfile.ZipFile(tmp_path / f"{name}.whl", "w") as wheel:
            wheel.writestr("a.dist-info/METADATA", text and f"Requires-Dist: {text}")
    assert [path.stem for path in wheels.dependencies(tmp_path, "aarch64")] == list(required)[::2]


def test_versions_compare_as_numbers():
    ordered = [
        "0.2.0+ff",
        "0.10.0.dev1+ff",
        "0.10.0rc1+b",
        "0.10.0rc2+a",
        "0.10.0+00",
        "0.10.0.post1+00",
        "1.0.0+00",
    ]
    assert all(map(builds.is_newer, ordered[1:], ordered))
    assert not any(map(builds.is_newer, ordered, ordered[1:]))
    assert not builds.is_newer("0.2.0+ff", "0.2.0+00")
    assert not builds.is_newer("0.2.0+00", "0.2.0+ff")


@pytest.mark.parametrize(
    "garbled", ["", "+ab", "ready", "9.9.\ufffd+ab", pytest.param("9" * 5000, id="huge")]
)
def test_a_garbled_build_is_older_than_any(garbled):
    assert builds.is_newer("0.0.1+00", garbled)
    assert not builds.is_newer(garbled, "0.0.1+00")
