"""Placement by local binds, builds, ports, watchers and Compose's own projects, as a pure function."""

import pytest

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.container_pb2 import Container
from gpufleet.common.v1.project_pb2 import (
    CONDITION_COMPLETED,
    PULL_POLICY_MISSING,
    PULL_POLICY_NEVER,
    Project,
    Service,
)
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_CONTAINER, HOLDER_KIND_PROJECT
from gpufleet.common.v1.user_pb2 import Requester
from gpufleet.inventory.v1.project_service_pb2 import Origin
from gpufleet_inventory.projects.parts import project_for
from gpufleet_inventory.scheduling import planner
from gpufleet_inventory.scheduling.requests import ProjectRequest
from gpufleet_rpc.errors import ResourceExhaustedError
from tests.support import planning
from tests.support.planning import service, snapshot

NEW = ["build", "deploy_options", "inline_files", "local_binds", "users", "watch_only"]
BUILD = {"context": {"path": "/home/me/app"}}


def host(name, *arguments, **fields):
    made = planning.host(name, *arguments, **fields)
    made.info.capabilities.extend(NEW)
    return made


def binding(name, path, gpus=None, mode="rw", refusal="", **fields):
    source = f"/home/me/{path[2:]}"
    bind = {"source": source, "name": path, "upload": {"refusal": refusal}}
    return service(name, gpus, config={"Binds": [f"{source}:/in:{mode}"]}, local_binds=[bind], **fields)


def publishing(name, port, address="", protocol="tcp", **fields):
    bindings = {f"80/{protocol}": [{"HostIp": address, "HostPort": str(port)}]}
    return service(name, config={"PortBindings": bindings}, **fields)


def request(*services, name="app", disabled=(), **fields):
    project = Project(name=name, services=services, disabled_services=disabled)
    return ProjectRequest(name, project, origin=Origin(boot_id="boot-desk"), **fields)


def decide(hosts, *services, **fields):
    return planner.plan(snapshot(hosts), [request(*services, **fields)])[0]


def seats(*given, **fields):
    """Each host's services, or the text of the refusal."""
    outcome = decide(*given, **fields)
    if isinstance(outcome, Exception):
        return str(outcome)
    return {part.host.name: " ".join(one.service.name for one in part.replicas) for part in outcome.parts}


def with_data(made):
    for container in made.usage.containers:
        container.has_volumes = True
    return made


def test_local_binds_prefer_the_callers_machine_and_go_elsewhere_if_they_must():
    hosts = [host("a", 0), host("b", 4), host("desk", 2)]
    assert seats(hosts, service("x")) == {"a": "x"}
    assert [part.is_origin for part in decide(hosts, binding("x", "./data")).parts] == [True]
    assert [(p.host.name, p.is_origin) for p in decide(hosts, binding("x", "./data", 4)).parts] == [
        ("b", False)
    ]


@pytest.mark.parametrize(
    ("first", "second", "are_tied"),
    [
        (binding("x", "./data", 2), binding("y", "./data", 2), True),
        (binding("x", "./data", 2), binding("y", "./data/in", 2, "ro"), True),
        (binding("x", "./data", 2, "ro"), binding("y", "./data/out", 2), True),
        (binding("x", "./data", 2), binding("y", "./data2", 2), False),
        (binding("x", "./data/a", 2), binding("y", "./data/b", 2), False),
        (binding("x", "./conf", 2, "ro"), binding("y", "./conf", 2, "ro"), False),
        (service("x", 2), service("y", 2, config={"VolumesFrom": ["service:x:ro"]}), True),
        (service("x", 2, build=BUILD), service("y", 2), True),
        (service("x", 2, build=BUILD), service("y", 2, build=BUILD), False),
    ],
)
def test_what_shares_files_or_a_built_image_stays_together(first, second, are_tied):
    assert ("which go together" in seats([host("a", 2), host("b", 2)], first, second)) == are_tied


def test_replicas_are_parted_only_if_they_write_to_no_local_path():
    hosts = [host("a", 1), host("b", 1)]
    assert seats(hosts, binding("x", "./conf", 1, "ro", replicas=2)) == {"a": "x", "b": "x"}
    assert "which go together" in seats(hosts, binding("x", "./out", 1, replicas=2))


def test_services_that_are_deployed_apart_stay_where_they_are():
    hosts = [with_data(host("a", running=[("x", [])])), with_data(host("b", running=[("y", [])]))]
    assert seats(hosts, binding("x", "~/.cache"), binding("y", "~/.cache")) == {"a": "x", "b": "y"}


def test_a_renamed_service_goes_to_the_folder_that_a_host_keeps():
    hosts = [host("a"), host("b", usage={"volumes": [{"name": "./data", "project": "app"}]}), host("desk")]
    assert seats(hosts, binding("new", "./data")) == {"b": "new"}


def test_what_cannot_be_sent_stays_at_home_or_gets_its_advice_once():
    large, others = binding("x", "./models", refusal="Use a volume."), [host(name) for name in "abcd"]
    assert seats(others, large) == "x mounts './models'. Use a volume."
    assert seats([*others, host("desk")], large) == {"desk": "x"}
    assert seats([*others, with_data(host("e", running=[("x", [])]))], large) == {"e": "x"}
    build = {"context": {"path": "/app", "upload": {"refusal": "Ignore more."}}}
    assert seats(others, service("x", build=build, pull_policy=PULL_POLICY_NEVER)).count("Ignore more.") == 1
    assert seats(others, service("x", build=build, pull_policy=PULL_POLICY_MISSING)) == {"a": "x"}


@pytest.mark.parametrize(
    "new",
    [
        binding("x", "./data"),
        service("x", build=BUILD),
        service("x", inline_files=[{"target": "/a"}]),
        service("x", 1, watch_only=True),
        service("x", force_recreate=True),
    ],
)
def test_an_older_shim_is_passed_over_for_what_it_does_not_know(new):
    assert seats([planning.host("a"), host("b")], new) == {"b": "x"}
    assert "The shim on a is too old to" in seats([planning.host("a")], new)


def test_an_older_shim_still_binds_what_it_did():
    assert seats([host("a"), planning.host("desk")], binding("x", "./data")) == {"desk": "x"}
    hosts = [host("a"), with_data(planning.host("b", running=[("x", [])]))]
    assert seats(hosts, binding("x", "~/weights")) == {"b": "x"}
    assert "too old to be sent files" in seats(hosts, binding("x", "./weights"))


def test_a_host_is_sent_the_services_that_its_builds_read():
    def on(base):
        return BUILD | {"additional_contexts": {"base": {"service": base}}}

    services = [
        service("x", build=on("middle")),
        service("middle", replicas=0, build=on("base")),
        service("base", replicas=0, build=BUILD),
        service("unused", replicas=0, build=BUILD),
    ]
    [part] = decide([host("a")], *services).parts
    sent = project_for(Project(services=services), part.replicas)
    assert [one.name for one in sent.services] == ["x", "middle", "base"]


def test_a_watcher_needs_such_gpus_to_be_there_and_takes_none():
    hosts = [host("a", 0), host("b", 2)]
    for gpu in hosts[1].info.accelerators:
        hosts[1].usage.accelerators.add(accelerator_id=gpu.id).holders.add(
            kind=HOLDER_KIND_PROJECT, name="other"
        )
    watcher = service("x", GpuRequest(all=True), watch_only=True)
    [part] = decide(hosts, watcher, requester=Requester(user={"name": "alice", "max_gpus": 0})).parts
    assert (part.host.name, part.assignment.accelerator_ids) == ("b", [])
    of_amd = service("x", GpuRequest(all=True, spec="amd"), watch_only=True)
    assert "no supported accelerator of that kind" in seats(hosts, of_amd)


@pytest.mark.parametrize(
    ("taken", "wanted", "is_free"),
    [
        ({"host_ip": "0.0.0.0"}, publishing("x", 8000), False),
        ({}, publishing("x", 8000, "127.0.0.1"), False),
        ({"host_ip": "127.0.0.1"}, publishing("x", 8000), False),
        ({"host_ip": "10.0.0.1"}, publishing("x", 8000, "127.0.0.1"), True),
        ({}, publishing("x", 8000, protocol="udp"), True),
        ({}, publishing("x", 8001), True),
        ({}, publishing("x", "8000-8010"), True),
    ],
)
def test_a_host_whose_port_is_taken_is_avoided(taken, wanted, is_free):
    other = Container(name="old-1", project="old", ports=[{"published": 8000, "protocol": "tcp"} | taken])
    told = seats([host("a", usage={"containers": [other]})], wanted)
    assert told == ({"a": "x"} if is_free else "Port 8000 of a is taken by old-1.")


def test_a_projects_own_port_is_free_unless_its_service_is_left_alone():
    hosts = [host("a", running=[("old", [])]), host("b")]
    hosts[0].usage.containers[0].ports.add(published=80, protocol="tcp")
    assert seats(hosts, publishing("x", 80)) == {"a": "x"}
    assert seats(hosts, publishing("x", 80), disabled=["old"]) == {"a": "", "b": "x"}


def test_replicas_and_requests_that_arrive_together_get_a_port_each():
    hosts = [host(name, 0) for name in "abc"]
    assert seats(hosts, publishing("x", 80, replicas=3)) == dict.fromkeys("abc", "x")
    assert "is taken by replica" in seats(hosts, publishing("x", 80, replicas=4))
    requests = [request(publishing("x", 80, machines=["a", "b"]), name=name) for name in ("p", "q", "r")]
    first, second, third = planner.plan(snapshot(hosts), requests)
    assert [one.parts[0].host.name for one in (first, second)] == ["a", "b"]
    assert "Port 80 of a is taken by p." in str(third)


def test_tied_replicas_that_publish_one_port_are_told_so_and_not_to_delete_their_data():
    hosts = [with_data(host("a", running=[("db", [])]))]
    told = seats(hosts, binding("db", "./data"), publishing("web", 80, replicas=2, after=["db"]))
    assert ("replica 2 of web cannot have its port" in told, "--volumes" in told) == (True, False)


def test_a_server_may_have_the_port_of_a_service_that_finishes_before_it():
    after = [{"service": "migrate", "condition": CONDITION_COMPLETED}]
    web = publishing("web", 80)
    web.MergeFrom(Service(dependencies=after))
    assert seats([host("a")], web, publishing("migrate", 80)) == {"a": "web migrate"}


def test_hosts_that_refuse_alike_share_one_note():
    refusals = {f"h{n}": ResourceExhaustedError(f"On h{n}: No such device.") for n in range(9)}
    decision = decide([host(f"h{n}") for n in range(10)], service("x"), refusals=refusals)
    assert decision.notes == ["h0, h1, h2 and 6 more are passed over. On h0: No such device."]


def test_a_take_over_goes_where_compose_has_the_project_and_counts_its_gpus():
    hosts = [host("a", 2), host("b", 1, usage={"compose_projects": ["app"]})]
    hosts[1].usage.accelerators.add(accelerator_id="b0").holders.add(
        kind=HOLDER_KIND_CONTAINER, name="app-x-1"
    )
    assert "--take-over" in decide(hosts, service("x", 1)).notes[0]
    assert seats(hosts, service("x", 1), service("web"), takes_over=True) == {"b": "x web"}
    assert "b has 1 idle of 1" in seats(hosts, service("x", 2), takes_over=True)
    assert "No host reports" in seats(hosts[:1], service("x"), takes_over=True)
    hosts[0].usage.compose_projects.append("app")
    assert "Choose one with x-machines" in seats(hosts, service("x"), takes_over=True)
    assert seats(hosts, service("x", machines=["b"]), takes_over=True) == {"b": "x"}
