"""A project with a volume never starts again on another host, on empty data."""

import shutil

import pytest

from gpufleet_rpc import errors
from tests.support.projects import actions, compose


def with_data(keys=""):
    return compose(db=f"volumes: ['data:/data'], {keys}") + "volumes: {data: {}}\n"


@pytest.fixture
async def two_hosts(fleet):
    """Left to itself, the planner chooses a."""
    await fleet.host("a")
    await fleet.host("b")
    assert actions(await fleet.deploy(with_data(), validate_only=True)) == ["create app-db-1 on a"]


@pytest.mark.parametrize("is_down", [False, True])
async def test_after_a_restore_of_an_older_backup(fleet, two_hosts, services, is_down):
    where = ("--database", services.database_url or "")
    await fleet.run("backup", "old.zip", *where)
    await fleet.deploy(with_data("x-machines: [b]"))
    if is_down:
        await fleet.call("remove_project", "app")
    await fleet.inventory.stop()
    await fleet.run("restore", "old.zip", "--force", *where)
    fleet.use(await services.inventory())
    await fleet.deploy(with_data())
    assert (await fleet.places(), fleet.engines["a"].volumes()) == ({"app-db-1": "b"}, [])


async def test_after_a_restore_while_the_hosts_docker_is_down(fleet, two_hosts, services):
    where = ("--database", services.database_url or "")
    await fleet.run("backup", "old.zip", *where)
    await fleet.deploy(with_data("x-machines: [b]"))
    await fleet.stop("b")
    await fleet.start("b", docker_host=f"unix://{services.folder}/no-docker.sock")
    await fleet.inventory.when("b", lambda now: "docker_unreachable" in [p.code for p in now.info.problems])
    await fleet.inventory.stop()
    await fleet.run("restore", "old.zip", "--force", *where)
    fleet.use(await services.inventory())
    with pytest.raises(errors.FailedPreconditionError, match="b has not told its containers"):
        await fleet.deploy(with_data())


async def test_after_a_restore_a_host_that_never_had_docker_holds_nothing_up(fleet, services):
    await fleet.host("a")
    await fleet.host("b", docker_host=f"unix://{services.folder}/no-docker.sock")
    where = ("--database", services.database_url or "")
    await fleet.run("backup", "old.zip", *where)
    await fleet.inventory.stop()
    await fleet.run("restore", "old.zip", "--force", *where)
    fleet.use(await services.inventory())
    await fleet.deploy(with_data())
    assert await fleet.places() == {"app-db-1": "a"}


@pytest.mark.parametrize("loss", ["the state folder", "the id"])
async def test_after_a_shims_identity_has_changed(fleet, two_hosts, loss):
    await fleet.deploy(with_data("x-machines: [b], x-gpu: '1'"))
    [before], state_dir = (await fleet.containers()).values(), fleet.shims["b"].state_dir
    await fleet.stop("b")
    if loss == "the id":
        # The id is a digest of this file and /etc/machine-id.
        (state_dir / "shim.id").write_text("0" * 32)
    else:
        shutil.rmtree(state_dir)
    await fleet.start("b")
    with pytest.raises(errors.FailedPreconditionError, match="gpufleet host adopt b"):
        await fleet.deploy(with_data("x-gpu: '1'"))
    await fleet.inventory.when("b", lambda now: now.usage.unadopted_projects)

    assert "b has taken over app." in (await fleet.run("host", "adopt", "b")).stdout
    [after] = (await fleet.containers()).values()
    assert (after.id, await fleet.held()) == (before.id, set(before.accelerator_ids))
    await fleet.deploy(with_data("x-gpu: '1'"))
    assert (await fleet.places(), fleet.engines["a"].volumes()) == ({"app-db-1": "b"}, [])


async def test_adopting_a_host_that_has_lost_its_data_takes_force(fleet, two_hosts):
    await fleet.deploy(with_data("x-machines: [b]"))
    state_dir = fleet.shims["b"].state_dir
    await fleet.stop("b")
    shutil.rmtree(state_dir)
    fleet.engines["b"].clear()
    await fleet.start("b")
    assert "no longer has the volumes app_data" in (await fleet.run("host", "adopt", "b", status=1)).stderr
    with pytest.raises(errors.FailedPreconditionError, match="gpufleet host adopt b"):
        await fleet.deploy(with_data())
    await fleet.run("host", "adopt", "b", "--force")
    await fleet.deploy(with_data())
    assert await fleet.places() == {"app-db-1": "b"}


async def test_work_under_an_id_that_is_not_on_record_is_adopted_only_by_name(fleet):
    await fleet.host("a")
    await fleet.host("b", docker_host=fleet.engines["a"].url)
    await fleet.deploy(with_data("x-machines: [b]"))
    await fleet.inventory.when("a", lambda now: now.usage.unadopted_projects)
    by_name = ("host", "adopt", "a", "--project", "app")
    assert "took over nothing" in (await fleet.run(*by_name)).stdout
    await fleet.stop("b")
    assert "is still b's" in (await fleet.run(*by_name, status=1)).stderr
    await fleet.inventory.remove("b", force=True)
    assert "took over nothing. Its Docker has app" in (await fleet.run("host", "adopt", "a")).stdout
    assert await fleet.places() == {}
    assert "a has taken over app." in (await fleet.run(*by_name)).stdout
    assert await fleet.places() == {"app-db-1": "a"}
    assert "no container or volume" in (await fleet.run(*by_name)).stdout


async def test_one_hosts_old_copy_can_be_dropped(fleet, two_hosts):
    await fleet.deploy(with_data("x-machines: [b]"))
    await fleet.stop("b")
    assert "gpufleet host rm --force b" in (await fleet.run("down", "-y", "app", status=1)).stderr
    await fleet.inventory.remove("b", force=True)
    await fleet.deploy(with_data())
    await fleet.start("b", is_new=True)
    await fleet.inventory.when("b", lambda now: now.usage.containers)
    with pytest.raises(errors.FailedPreconditionError, match="down --volumes --host HOST app"):
        await fleet.deploy(with_data())

    assert "app is down on b." in (await fleet.run("down", "-y", "--volumes", "--host", "b", "app")).stdout
    assert [fleet.engines[name].volumes() for name in "ab"] == [["app_data"], []]
    assert actions(await fleet.deploy(with_data())) == ["keep app-db-1 on a"]


async def test_the_client_takes_a_string_for_one_project_to_adopt(fleet):
    await fleet.host("a")
    await fleet.host("b", docker_host=fleet.engines["a"].url)
    await fleet.deploy(with_data("x-machines: [b]"))
    await fleet.inventory.when("a", lambda now: now.usage.unadopted_projects)
    await fleet.stop("b")
    await fleet.inventory.remove("b", force=True)
    assert await fleet.call("adopt_instance", "a", projects="app") == ["app"]
