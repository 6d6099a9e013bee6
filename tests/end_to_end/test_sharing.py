"""An admin and two users, each on a machine of their own, over TLS and on a real engine."""

import functools
import shlex

import pytest

from tests.support.projects import compose
from tests.support.projects import engines as engines
from tests.support.releases import CURRENT, MixedFleet
from tests.support.users import make_homes
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("sharing")


def test_a_lab_shares_its_gpus_and_nobody_can_do_harm(shell, engines):
    shell.environment["GPUFLEET_LOG_LEVEL"] = "debug"
    fleet, homes = MixedFleet(shell, engines), make_homes(shell.folder)
    inventory = shell.inventory("--tls")
    shell.environment["GPUFLEET_CA_CERT"] = str(shell.state_dir / "keys/ca.crt")
    fleet.add_host("a", CURRENT, gpus=4, joins=True)
    del shell.environment["GPUFLEET_CA_CERT"]
    admin, secrets = shell.run, []
    admin("user", "defaults", "--max-gpus", "2", "--max-time", "24h", "--mount", f"{homes}/{{user}}")

    def invite(name):
        added = shell.json("user", "add", name)
        own = {"XDG_CONFIG_HOME": str(shell.folder / name), "GPUFLEET_STATE_DIR": str(shell.folder / name)}
        laptop = functools.partial(shell.run, GPUFLEET_SERVER="", **own)
        laptop(*shlex.split(added["login"])[1:])
        secrets.append(added["token"])
        return laptop

    alice, bob = invite("alice"), invite("bob")
    held = alice("allocate", "--gpu", "2").stdout.split()[1].rstrip(":")
    assert "belongs to alice" in bob("release", held, status=1).stderr
    assert held in alice("allocate", "--gpu", "1", status=1).stderr
    for command in ("token revoke alice", "token create mine --role admin", "user set bob --max-gpus 8"):
        assert "needs an admin token" in bob(*command.split(), status=1).stderr
    for folder in (homes / "private", homes / "alice", "/"):
        assert "not beneath" in bob("run", "-v", f"{folder}:/p", "busybox", "cat", "/p/file", status=1).stderr
    assert "`privileged`" in bob("run", "--privileged", "busybox", status=1).stderr

    (train := shell.folder / "train").mkdir()
    (train / "compose.yaml").write_text(compose(job="x-gpu: '1', environment: [KEY=hunter-2]"))
    deploy = ("deploy", "-y", "-f", train / "compose.yaml")
    alice(*deploy)
    hers = engines["a"].inspect("train-job-1")["Id"]
    assert "project of alice. Choose another, with `deploy -p NAME`" in bob(*deploy, status=1).stderr
    for command in ("down train -y", "logs train"):
        assert "belongs to alice" in bob(*command.split(), status=1).stderr
    bob(*deploy, "-p", "train-bob")
    assert [row.split()[-1] for row in bob("ps").stdout.splitlines()] == ["OWNER", "alice", "bob"]
    assert "train belongs to alice" in admin(*deploy, "--dry-run").stdout
    alice("run", "--gpu", "1", "-v", f"{homes}/alice/out:/out", "busybox", "touch", "/out/checkpoint")
    assert (homes / "alice/out/checkpoint").stat().st_uid == 2001
    assert engines["a"].inspect("train-job-1")["Id"] == hers

    shell.environment["GPUFLEET_TOKEN"] = secrets[0]
    following = shell.start("logs", "-f", "train")
    del shell.environment["GPUFLEET_TOKEN"]
    following.wait_for("hi")
    left = admin("user", "rm", "alice").stdout
    assert held in left and "train" in left
    until(lambda: following.popen.poll() == 1)
    assert "revoked" in following.stderr and "revoked" in alice("fleet", status=1).stderr
    admin("release", held)
    assert "alice (token admin)" in bob("events", "-n", "1").stdout
    logged = inventory.stderr + fleet.services["a"].stderr
    assert [text for text in (*secrets, "hunter-2", "Traceback") if text in logged] == []
