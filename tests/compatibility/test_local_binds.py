"""A relative bind keeps working where the inventory or the shim is of an earlier release."""

from tests.support.projects import compose
from tests.support.releases import CURRENT
from tests.support.waiting import until


def test_a_relative_bind_stays_in_place_through_an_upgrade(fleet, shell, old):
    (shell.folder / "site").mkdir()
    web = "volumes: ['./site:/site:odd']"
    (shell.folder / "compose.yaml").write_text("name: app\n" + compose(web=web))
    fleet.start_inventory(old)
    fleet.add_host("a", old, gpus=0)
    assert fleet.run("deploy", "-y").stderr.count("does nothing") == 1
    made = fleet.engines["a"].inspect("app-web-1")
    assert [mount["Source"] for mount in made["Mounts"]] == [str(shell.folder / "site")]
    assert "Upgrade gpufleet" in fleet.run("deploy", "-y", "--wait", status=1).stderr
    fleet.start_inventory(CURRENT)
    fleet.until_status("a", "ONLINE")
    assert "up to date" in fleet.run("deploy", "-y", "--wait").stdout
    assert "too old to recreate" in fleet.run("deploy", "-y", "--force-recreate", status=1).stderr
    fleet.start_shim("a", CURRENT)
    until(lambda: "local_binds" in fleet.json("host", "show", "a")["info"]["capabilities"])
    assert "up to date" in fleet.run("deploy", "-y").stdout
    assert fleet.engines["a"].inspect("app-web-1")["Id"] == made["Id"]
    fleet.run("down", "-y", "--volumes")
    fleet.run("deploy", "-y")
    assert fleet.engines["a"].inspect("app-web-1")["Mounts"] == made["Mounts"]
