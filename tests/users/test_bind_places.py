"""Whether a path of the caller's is bound in place or sent, over deploys from several machines."""

import pytest

import gpufleet_compose
from gpufleet.common.v1.project_pb2 import Action
from gpufleet.common.v1.user_pb2 import Mount, User
from gpufleet.errors import AlreadyExistsError, FailedPreconditionError, PermissionDeniedError
from tests.support.folders import make
from tests.support.projects import compose
from tests.support.users import make_homes

pytestmark = pytest.mark.xdist_group("user-confinement")

WEB = "app-web-1"


@pytest.fixture
async def deploy(fleet, monkeypatch):
    """Returns the action, its reason and the notes. `here` is whether the caller is on the host."""
    monkeypatch.setattr("gpufleet_shim.projects.rollout.TRIAL_SECONDS", 0.05)
    await fleet.host("a")

    async def call(folder, *, here=False, token="", portable=True, volume="./data:/data", **options):
        monkeypatch.setattr("gpufleet_inventory.scheduling.feasibility.is_origin", lambda *_: here)
        make(
            folder,
            {"compose.yaml": "name: app\n" + compose(web=f"network_mode: none, volumes: ['{volume}']")},
        )
        project = gpufleet_compose.load([folder / "compose.yaml"], environment={}, portable=portable).project
        replies = await fleet.call("deploy_project", project, token=token, **options)
        *_, plan = (reply.plan for reply in replies if reply.HasField("plan"))
        [step] = plan.steps
        return Action.Name(step.action)[7:].lower(), step.reason, " ".join(plan.notes)

    return call


@pytest.fixture
def folders(tmp_path):
    return [make(tmp_path / name / "app", {"data/file": "1"}) for name in ("one", "two")]


def bound(fleet):
    [mount] = fleet.engines["a"].inspect(WEB)["Mounts"]
    return mount["Source"]


@pytest.mark.parametrize("portable", [True, False])
async def test_in_place_stays_in_place(fleet, deploy, folders, portable):
    own, other = folders
    await deploy(own, here=True, portable=portable)
    action, _, notes = await deploy(other)
    assert (action, f"./data stays bound to {own}/data" in notes) == ("keep", True)
    assert (await deploy(other, volume="./data:/data:ro"))[0] == "recreate"
    await deploy(other, volume="./data:/moved")
    assert bound(fleet) == f"{own}/data"
    assert await deploy(own, here=True, volume="./data:/moved") == ("keep", "", "")


async def test_on_the_host_a_bind_follows_an_edit_and_the_callers_folder(fleet, deploy, folders):
    own, other = folders
    await deploy(own, here=True, volume=f"{other}/data:/data")
    await deploy(own, here=True)
    assert bound(fleet) == f"{own}/data"
    _, _, notes = await deploy(other, here=True)
    assert (bound(fleet), f"./data is no longer bound to {own}/data" in notes) == (f"{other}/data", True)
    moved = other.rename(other.with_name("moved"))
    await deploy(moved, here=True)
    assert bound(fleet) == f"{moved}/data"


async def test_sent_stays_sent_and_a_changed_file_is_a_change(fleet, deploy, folders):
    one, two = folders
    await deploy(one)
    made, copy = fleet.engines["a"].inspect(WEB), fleet.shims["a"].state_dir / bound(fleet)
    assert copy.is_relative_to(fleet.shims["a"].state_dir)
    assert [(await deploy(two))[0], (await deploy(two, here=True))[0]] == ["keep", "keep"]

    make(two, {"data/file": "22"})
    assert (await deploy(two, validate_only=True))[:2] == ("update", "the files of ./data changed")
    assert (copy / "file").read_text() == "1"
    await deploy(two)
    assert ((copy / "file").read_text(), fleet.engines["a"].inspect(WEB)["State"]) == ("22", made["State"])

    await fleet.call("remove_project", "app")
    await deploy(two, here=True)
    assert bound(fleet) == str(copy)
    await fleet.call("remove_project", "app", volumes=True)
    await deploy(two, here=True)
    assert (bound(fleet), copy.exists()) == (f"{two}/data", False)


async def test_a_user_on_the_host_gets_a_copy_of_what_they_may_not_mount(
    fleet, deploy, admin, alice, bob, tmp_path
):
    folder = make(make_homes(tmp_path) / "alice", {"data/file": "1"})
    _, _, notes = await deploy(folder, here=True, token=alice.token)
    assert "./data is copied, and not bound in place" in notes and "--mount" in notes

    with pytest.raises(FailedPreconditionError, match=r"\(none\).*user set alice --append --mount /srv`"):
        await deploy(folder, token=alice.token, volume="./data:/data', '/srv:/srv")

    await alice.remove_project("app")
    [host] = await fleet.call("list_instances")
    assert [(one.name, one.project, one.user) for one in host.usage.volumes] == [("./data", "app", "alice")]
    with pytest.raises((PermissionDeniedError, AlreadyExistsError), match="alice"):
        await deploy(folder, token=bob.token)
    await alice.remove_project("app", volumes=True)

    await admin.update_user("alice", User(mounts=[Mount(path=str(folder))]), "mounts")
    assert await deploy(folder, here=True, token=alice.token) == ("create", "", "")
    await admin.update_user("alice", User(), "mounts")
    with pytest.raises(FailedPreconditionError, match="not beneath the folders that you may mount"):
        await deploy(folder, token=alice.token)
