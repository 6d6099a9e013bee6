"""An upgrade of the shim recreates no container."""

from tests.support.projects import compose
from tests.support.releases import CURRENT
from tests.support.waiting import until


def test_what_a_release_deployed_is_up_to_date(fleet, shell, old):
    text = compose(
        db="gpus: all, ports: ['8080:80'], devices: [/dev/zero], volumes: ['rows:/rows', /scratch]",
        web="network_mode: 'service:db', environment: {A: b}, mem_limit: 64m",
    )
    (shell.folder / "compose.yaml").write_text(f"name: app\n{text}volumes: {{rows: }}")
    fleet.cli = old
    fleet.start_inventory(old)
    fleet.add_host("a", old, gpus=2)
    fleet.run("deploy", "-y")
    fleet.cli = CURRENT
    fleet.start_inventory(CURRENT)
    fleet.start_shim("a", CURRENT)
    until(lambda: fleet.containers()["app-db-1"].get("ports"))
    assert "up to date" in fleet.run("deploy", "-y").stdout
