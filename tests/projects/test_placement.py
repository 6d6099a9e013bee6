"""Placement as a pure function, over hosts that are only messages."""

from types import SimpleNamespace

import pytest

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import Project
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_PROJECT
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE
from gpufleet.inventory.v1.project_service_pb2 import HostPlacement, Origin, ProjectPlacement
from gpufleet_inventory.hosts import identity
from gpufleet_inventory.projects.parts import project_for
from gpufleet_inventory.scheduling import planner
from gpufleet_inventory.scheduling.requests import ProjectRequest
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError
from tests.support.planning import host, service, snapshot

DATA = {"Binds": ["app_data:/data"]}


def lay_out(hosts, *services, records=None, refusals=None, is_here=False, disabled=(), unconfirmed=()):
    placement = ProjectPlacement(name="app")
    for name, record in (records or {}).items():
        placement.hosts.add(shim_id=name).MergeFrom(record)
    project = Project(name="app", services=services, disabled_services=disabled)
    request = ProjectRequest("r", project, "", Origin(boot_id="boot-b", hostname="desk"), refusals or {})
    fleet = snapshot(
        hosts, placements={"app": placement}, boot_id="boot-b" if is_here else "", unconfirmed=unconfirmed
    )
    [outcome] = planner.plan(fleet, [request])
    if isinstance(outcome, Exception):
        raise outcome
    replicas = {part.host.name: part.replicas for part in outcome.parts if part.replicas}
    return SimpleNamespace(replicas=replicas, notes=outcome.notes)


def seats(*given, **options):
    layout = lay_out(*given, **options)
    return {name: sorted(each.key for each in replicas) for name, replicas in layout.replicas.items()}


def refusal(*given, **options):
    with pytest.raises(GpufleetError) as raised:
        lay_out(*given, **options)
    return str(raised.value)


def test_a_project_goes_to_one_host_where_it_fits():
    assert seats([host("a", 2), host("b", 4)], service("x", 2), service("y", 2), service("web")) == {
        "b": ["web/1", "x/1", "y/1"]
    }


def test_replicas_are_parted_last_and_the_plan_says_so():
    hosts = [host("a", 2), host("b", 3)]
    assert seats(hosts, service("x", 1), service("y", 1, replicas=3)) == {
        "a": ["x/1"],
        "b": ["y/1", "y/2", "y/3"],
    }
    spread = lay_out(hosts, service("y", 1, replicas=5))
    assert {name: len(each) for name, each in spread.replicas.items()} == {"a": 2, "b": 3}
    assert "The replicas of y are spread over a and b." in spread.notes


@pytest.mark.parametrize(
    "tie",
    [
        {"after": ["x"]},
        {"config": {"NetworkMode": "service:x"}},
        {"config": {"IpcMode": "service:x"}},
        {"config": {"Mounts": [{"Type": "volume", "Source": "app_data", "Target": "/in"}]}},
    ],
)
def test_services_that_are_tied_are_never_parted(tie):
    hosts, first = [host("a", 2), host("b", 2)], service("x", 2, config=DATA)
    assert seats(hosts, first, service("y", 2)) == {"a": ["x/1"], "b": ["y/1"]}
    assert "containers of x and y, which go together" in refusal(hosts, first, service("y", 2, **tie))


def test_machines_limit_a_service_and_all_that_is_tied_to_it():
    hosts = [host("a"), host("b")]
    assert seats(hosts, service("x", after=["y"]), service("y", machines=["b"])) == {"b": ["x/1", "y/1"]}
    clash = refusal(hosts, service("x", after=["y"], machines=["a"]), service("y", machines=["b"]))
    assert "a is not among the x-machines of y" in clash


def test_claims_for_all_or_by_id_share_and_counts_do_not():
    everything, first = GpuRequest(all=True), GpuRequest(accelerator_ids=["0"])
    sharing = [service("x", everything, replicas=2), service("y", first), service("z", first)]
    assert list(seats([host("a", 1)], *sharing)) == ["a"]
    assert "needed by the rest of the project" in refusal(
        [host("a", 1)], service("x", 1), service("y", first)
    )


def test_a_service_stays_while_it_fits_and_one_that_grows_is_the_one_to_leave():
    hosts = [host("b", 4), host("a", 4, running=[("x", [0]), ("y", [1, 2])])]
    assert seats(hosts, service("x", 2), service("y", 2)) == {"a": ["x/1", "y/1"]}
    moved = lay_out(hosts, service("x", 3), service("y", 2))
    assert [each.key for each in moved.replicas["b"]] == ["x/1"]
    assert moved.notes[0].startswith("x must leave a. ")


def test_a_disabled_service_keeps_its_accelerators():
    hosts = [host("a", 1, running=[("old", [0])]), host("b", 1)]
    assert list(seats(hosts, service("x", 1))) == ["a"]
    assert list(seats(hosts, service("x", 1), disabled=["old"])) == ["b"]


def test_a_cordoned_host_keeps_what_it_has_and_takes_nothing_new():
    hosts = [host("a", running=[("x", [0])], usage={"cordon_reason": "repair"}), host("b")]
    assert seats(hosts, service("x", 1), service("web")) == {"a": ["x/1"], "b": ["web/1"]}
    assert "a is cordoned (repair)" in refusal(hosts[:1], service("x", 1), service("web"))


@pytest.mark.parametrize(
    ("record", "config"),
    [({"anchored_replicas": ["db/1"]}, {"Binds": ["/srv:/data"]}), ({"volumes": ["app_data"]}, DATA)],
)
def test_a_service_with_volumes_goes_back_to_them_or_nowhere(record, config):
    records, db = {"b": HostPlacement(**record)}, service("db", config=config)
    assert seats([host("a"), host("b")], db, records=records) == {"b": ["db/1"]}
    told = refusal([host("a"), host("b", status=INSTANCE_STATUS_UNREACHABLE)], db, records=records)
    assert "must stay with the volumes on b" in told
    assert "gpufleet down --volumes app" in told
    assert seats([host("a"), host("b")], service("db"), records=records) == {"a": ["db/1"]}


def test_services_with_volumes_on_two_hosts_cannot_be_tied():
    records = {name: HostPlacement(anchored_replicas=[f"{name}/1"]) for name in "ab"}
    bound = {"Binds": ["/srv:/srv"]}
    services = service("a", config=bound), service("b", config=bound, after=["a"])
    assert "have volumes on a and b" in refusal([host("a"), host("b")], *services, records=records)


def test_a_relative_bind_runs_only_on_the_machine_that_read_the_file():
    site = service("site", relative_binds=["./html"])
    assert list(seats([host("a"), host("b")], site)) == ["b"]
    assert list(seats([host("a")], site, is_here=True)) == ["a"]
    told = refusal([host("a", address="a:7412", certificate={"name": "a"})], site, is_here=True)
    assert "mounts './html', a path on desk" in told
    assert "absolute path" in told


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"simulated": True}, "a is simulated"),
        ({"kubernetes": {"schedulable": True}}, "a is a Kubernetes node"),
        ({"address": "a:7412"}, "plain TCP"),
    ],
)
def test_hosts_that_run_no_containers_are_never_chosen(fields, why):
    assert list(seats([host("a", **fields), host("b")], service("x", 1))) == ["b"]
    assert why in refusal([host("a", **fields)], service("x", 1))


def test_a_refusal_is_the_first_reason_given():
    hosts = [host("a", simulated=True), host("b", simulated=True), host("c")]
    refusals = {"c": FailedPreconditionError("On c: Docker is down.")}
    told = refusal(hosts, service("x"), refusals=refusals)
    assert told.startswith("No host can take this. On c: Docker is down. a is simulated")


def test_a_host_is_sent_only_what_its_own_containers_need():
    private = service("db", config=DATA | {"NetworkMode": "app_back"}, machines=["a"])
    private.image = "registry.example/db"
    public = service("web", 1, replicas=3, config={"NetworkMode": "app_front"})
    project = Project(
        name="app",
        services=[private, public],
        networks=[{"name": "app_back"}, {"name": "app_front"}],
        volumes=[{"name": "app_data"}],
        credentials=[{"registry": "registry.example", "password": "secret"}],
    )
    layout = lay_out([host("a", 1), host("b", 2)], private, public)
    on_a, on_b = (project_for(project, layout.replicas[name]) for name in "ab")
    assert [len(each) for each in (on_a.services, on_a.networks, on_a.volumes, on_a.credentials)] == [
        2,
        2,
        1,
        1,
    ]
    assert [(each.name, each.replicas) for each in on_b.services] == [("web", [2, 3])]
    assert ([each.name for each in on_b.networks], on_b.volumes, on_b.credentials) == (["app_front"], [], [])


def test_a_few_reasons_do_not_pass_for_all():
    with pytest.raises(GpufleetError, match=r"^No host can take this\. a is simulated"):
        lay_out([host(name, simulated=True) for name in "abc"], service("web"))


def test_more_replicas_than_one_shim_takes_are_spread():
    spread = lay_out([host("a", 0), host("b", 0)], service("web", replicas=1200))
    assert sorted(map(len, spread.replicas.values())) == [200, 1000]


def test_a_refusal_does_not_hide_that_the_other_hosts_are_full():
    hosts = [host("a", 1), host("b", 1)]
    hosts[1].usage.accelerators.add(accelerator_id="b0").holders.add(kind=HOLDER_KIND_PROJECT, name="other")
    told = refusal(hosts, service("x", 1), refusals={"a": FailedPreconditionError("On a: Docker is down.")})
    assert "On a: Docker is down." in told
    assert "project other" in told


def test_after_a_restore_only_a_report_shows_that_a_silent_host_lacks_the_data():
    hosts, db = [host("a"), host("b", status=INSTANCE_STATUS_UNREACHABLE)], service("db", config=DATA)
    for records in ({}, {"a": HostPlacement(volumes=["app_data"])}):
        assert "b has not told its containers" in refusal(hosts, db, records=records, unconfirmed=hosts[1:])
    hosts[0].usage.volumes.add(name="app_data", project="app")
    assert seats(hosts, db, unconfirmed=hosts[1:]) == {"a": ["db/1"]}


@pytest.mark.parametrize("has_rejoined", [True, False])
def test_a_bound_path_under_an_earlier_shim_id_must_be_adopted(has_rejoined):
    hosts, records = [host("a"), host("b")], {"b": HostPlacement(anchored_replicas=["db/1"])}
    if has_rejoined:
        identity.rejoin(hosts[1], "new", [ProjectPlacement(hosts=[HostPlacement(shim_id="b")])])
    else:
        hosts[1].shim_id = "new"
        hosts[1].usage.unadopted_projects.add(name="app", shim_id="b", containers=["app-db-1"])
    db = service("db", config={"Binds": ["/srv:/data"]})
    assert "gpufleet host adopt b" in refusal(hosts, db, records=records)
