"""Placement as a pure function, over hosts that are only messages."""

import pytest

from gpufleet.common.v1.accelerator_pb2 import Accelerator
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import Project, Service
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_PROJECT, Holder
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE, Instance
from gpufleet.inventory.v1.project_service_pb2 import HostPlacement, Origin
from gpufleet_inventory.projects.fitting import Situation
from gpufleet_inventory.projects.footprints import Footprint, containers_on
from gpufleet_inventory.projects.placement import Choices, place
from gpufleet_inventory.projects.shares import share_of
from gpufleet_rpc.errors import FailedPreconditionError, GpufleetError

DATA = {"Binds": ["app_data:/data"]}


def host(name, gpus=4, running=(), **fields):
    """`running` has a service's name and its GPUs' indexes for each container of the project `app`."""
    made = Instance(id=name, name=name, status=INSTANCE_STATUS_ONLINE, address="unix:/shim.sock")
    made.MergeFrom(Instance(**fields))
    made.info.capabilities.append("containers")
    made.info.boot_id = f"boot-{name}"
    for index in range(gpus):
        made.info.accelerators.append(
            Accelerator(id=f"{name}{index}", index=index, vendor="nvidia", name="H100", allocatable=True)
        )
    for service, indexes in running:
        ids = [f"{name}{index}" for index in indexes]
        made.usage.containers.append(
            Container(project="app", service=service, replica=1, accelerator_ids=ids)
        )
        for each in ids:
            made.usage.accelerators.add(
                accelerator_id=each, holders=[Holder(kind=HOLDER_KIND_PROJECT, name="app")]
            )
    return made


def service(name, gpus=None, replicas=1, after=(), config=None, **fields):
    made = Service(name=name, image="busybox", replicas=range(1, replicas + 1), **fields)
    if gpus:
        made.gpus.add(request=GpuRequest(spec=str(gpus)) if isinstance(gpus, int) else gpus)
    for each in after:
        made.dependencies.add(service=each)
    made.engine_config.update({"HostConfig": config or {}})
    return made


def lay_out(hosts, *services, records=None, refusals=None, is_here=False, disabled=()):
    footprints = {
        each.name: Footprint(each, list(containers_on(each)), (records or {}).get(each.name, HostPlacement()))
        for each in hosts
    }
    project = Project(name="app", services=services, disabled_services=disabled)
    situation = Situation(
        project, footprints, Origin(boot_id="boot-b", hostname="desk"), is_here, refusals or {}
    )
    choices = {
        each.name: Choices([h for h in hosts if h.name in each.machines or not each.machines])
        for each in services
    }
    return place(situation, choices)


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
    assert refusal(hosts, service("x"), refusals=refusals).startswith("On c: Docker is down.")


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
    on_a, on_b = (share_of(project, layout.replicas[name]) for name in "ab")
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
