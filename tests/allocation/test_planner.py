"""The planner's two promises, on fleets and requests that a seed makes up."""

import random

import pytest

from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import Project
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_ALLOCATION
from gpufleet.inventory.v1.allocation_service_pb2 import AllocateRequest
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE
from gpufleet.inventory.v1.project_service_pb2 import Origin
from gpufleet_inventory.auth.principals import Principal
from gpufleet_inventory.projects import validation
from gpufleet_inventory.scheduling import planner
from gpufleet_inventory.scheduling.requests import AllocationRequest, Decision, ProjectRequest
from gpufleet_rpc.errors import InvalidArgumentError
from tests.support.planning import host, service, snapshot

MODELS = ("H100", "L4")


def random_fleet(rng):
    """Also the model of each accelerator that may be given out, by host and id."""
    hosts, idle = [], {}
    for name in "abcdefgh"[: rng.randint(1, 8)]:
        made, model = host(name, rng.choice([0, 1, 2, 4, 8])), rng.choice(MODELS)
        idle[name] = {}
        for accelerator in made.info.accelerators:
            accelerator.name = model
            if rng.random() < 0.2:
                use = made.usage.accelerators.add(accelerator_id=accelerator.id)
                use.holders.add(kind=HOLDER_KIND_ALLOCATION, name="earlier")
            else:
                idle[name][accelerator.id] = model
        if rng.random() < 0.1:
            made.status, idle[name] = INSTANCE_STATUS_UNREACHABLE, {}
        elif rng.random() < 0.1:
            made.usage.cordon_reason, idle[name] = "repair", {}
        hosts.append(made)
    return hosts, idle


def random_request(rng, name):
    """Also the model that it needs, how many a container, and how many containers."""
    model, count = rng.choice(["", *MODELS]), rng.choice([1, 1, 2, 3, 4, 8])
    gpu = GpuRequest(spec=f"{model}:{count}" if model else str(count))
    if rng.random() < 0.5:
        origin = Origin(boot_id=f"boot-{rng.choice('abz')}")
        return AllocationRequest(name, AllocateRequest(gpu=gpu), origin), model, count, 1
    replicas = rng.choice([1, 1, 2, 5])
    project = Project(name=name, services=[service("x", gpu, replicas)])
    return ProjectRequest(name, project), model, count, replicas


@pytest.mark.parametrize("seed", range(10))
def test_no_gpu_is_booked_twice_and_nothing_that_fits_is_refused(seed):
    rng, granted, refused = random.Random(seed), 0, 0
    for _fleet in range(15):
        (hosts, idle), in_flight = random_fleet(rng), []
        for batch in range(3):
            asked = [random_request(rng, f"r{batch}-{number}") for number in range(rng.randint(1, 6))]
            outcomes = planner.plan(snapshot(hosts, assignments=list(in_flight)), [one[0] for one in asked])
            for (_, model, count, replicas), outcome in zip(asked, outcomes, strict=True):
                room = sum(
                    sum(model in ("", one) for one in gpus.values()) // count for gpus in idle.values()
                )
                assert isinstance(outcome, Decision) == (room >= replicas), outcome
                if room < replicas:
                    refused += 1
                    continue
                granted += 1
                in_flight += [part.assignment for part in outcome.parts]
                # Taking one twice, or one that was never idle, is a KeyError.
                taken = [
                    idle[part.host.name].pop(id_)
                    for part in outcome.parts
                    for id_ in part.assignment.accelerator_ids
                ]
                assert len(taken) == count * replicas
                assert not model or set(taken) == {model}
    assert granted > 10 < refused


def test_an_allocation_goes_to_the_callers_host_while_that_has_room():
    asked = AllocateRequest(gpu=GpuRequest(spec="1"))
    requests = [AllocationRequest(f"r{n}", asked, Origin(boot_id="boot-b")) for n in range(3)]
    outcomes = planner.plan(snapshot([host("a", 1), host("b", 2)]), requests)
    assert [outcome.parts[0].host.name for outcome in outcomes] == ["b", "b", "a"]


def test_a_shim_that_gave_another_gpu_than_planned_is_not_overbooked():
    asked, only = AllocateRequest(gpu=GpuRequest(spec="1")), host("a", 2)
    first, second = planner.plan(snapshot([only]), [AllocationRequest(name, asked) for name in "xy"])
    in_flight = [decision.parts[0].assignment for decision in (first, second)]
    use = only.usage.accelerators.add(accelerator_id=in_flight[0].accelerator_ids[0])
    use.holders.add(kind=HOLDER_KIND_ALLOCATION, name="y")
    [third] = planner.plan(snapshot([only], assignments=in_flight), [AllocationRequest("z", asked)])
    assert third.code == "RESOURCE_EXHAUSTED"


def test_a_request_that_breaks_the_planner_fails_alone():
    broken = Project(name="p", services=[service("x", config={"Memory": float("inf")})])
    sound = AllocationRequest("a", AllocateRequest(gpu=GpuRequest(spec="1")))
    outcomes = planner.plan(snapshot([host("a")]), [ProjectRequest("p", broken), sound])
    assert [type(outcome) for outcome in outcomes] == [ValueError, Decision]
    with pytest.raises(InvalidArgumentError, match="settings of x is not finite"):
        validation.check_project(broken, "", Principal())
