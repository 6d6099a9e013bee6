"""The queue's order, reservations and estimates, on the planner alone and in simulated time."""

import itertools
import math
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulated_queue import EPOCH, SimulatedQueue, host
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import Project
from gpufleet.common.v1.usage_pb2 import HOLDER_KIND_PROJECT, Holder
from gpufleet.common.v1.user_pb2 import User
from gpufleet.inventory.v1.allocation_service_pb2 import AllocateRequest
from gpufleet.inventory.v1.queue_pb2 import Needs, Standing
from gpufleet_inventory.scheduling import fair_share, planner
from gpufleet_inventory.scheduling.job_planner import JobPlanner
from gpufleet_inventory.scheduling.requests import AllocationRequest, Decision, ProjectRequest
from gpufleet_inventory.scheduling.snapshot import ProposedFleet
from tests.support.planning import service

HOUR = 3600


def gpus(spec=1, **needs):
    return Needs(gpu=GpuRequest(spec=str(spec)), **needs)


def hosts_of(job):
    return [assignment.instance_id for assignment in job.assignments]


def estimates(queue):
    snapshot = queue.snapshot()
    job_planner = JobPlanner(ProposedFleet(snapshot), snapshot.queue)
    plan = job_planner.plan()
    job_planner.forecast()
    return {job_id: time - EPOCH for job_id, time in plan.estimates.items()}


@pytest.mark.parametrize("count", [1, 2])
def test_a_single_job_goes_ahead_of_someone_elses_sweep(count):
    queue = SimulatedQueue([host("a", 4)])
    for number in range(50):
        queue.submit(gpus(count), 100 + number, user="alice")
    queue.run_until(10)
    single = queue.submit(gpus(), 10, user="bob")
    queue.run_until(math.inf)
    assert single.start_time == 100


def test_gpu_hours_are_given_out_by_shares():
    queue = SimulatedQueue([host("a", 8)], [User(name="alice", shares=3), User(name="bob")])
    jobs = [
        queue.submit(gpus(), 600 + number, user=user) for number in range(300) for user in ("alice", "bob")
    ]
    queue.run_until(5 * HOUR)
    started = Counter(job.submission.user for job in jobs if job.start_time is not None)
    assert 2.7 < started["alice"] / started["bob"] < 3.3


@pytest.mark.parametrize(("days", "first"), [(0, "bob"), (30, "alice")])
def test_past_use_counts_and_fades(days, first):
    queue = SimulatedQueue([host("a", 1)])
    queue.submit(gpus(), 10 * HOUR, user="alice")
    queue.run_until(10 * HOUR + days * 24 * HOUR)
    queue.submit(gpus(), HOUR, user="bob")
    queue.run_until(queue.now + HOUR)
    jobs = {user: queue.submit(gpus(), 1, user=user) for user in ("alice", "bob")}
    queue.run_until(math.inf)
    assert min(jobs, key=lambda user: jobs[user].start_time) == first


def test_use_halves_in_a_week_and_a_clock_that_goes_back_changes_nothing():
    standing = fair_share.holding(Standing(), 2, EPOCH)
    standing = fair_share.holding(standing, 0, EPOCH + HOUR)
    assert standing.gpu_hours == pytest.approx(2, rel=0.01)
    assert fair_share.gpu_hours(standing, EPOCH + HOUR + 7 * 24 * HOUR) == pytest.approx(1, rel=0.01)
    assert fair_share.gpu_hours(standing, EPOCH - HOUR) == standing.gpu_hours


def test_a_users_priority_orders_only_their_own_jobs_and_an_admins_orders_all():
    queue = SimulatedQueue([host("a", 1)])
    queue.submit(gpus(), 100, user="alice")
    queue.run_until(1)
    jobs = {
        "alice low": queue.submit(gpus(), 1, user="alice"),
        "alice high": queue.submit(gpus(), 1, user="alice", priority=1000),
        "admin low": queue.submit(gpus(), 1, priority=-1),
        "bob": queue.submit(gpus(), 1, user="bob", priority=-1000),
        "admin high": queue.submit(gpus(), 1, priority=1),
    }
    queue.run_until(math.inf)
    order = sorted(jobs, key=lambda name: jobs[name].start_time)
    assert order == ["admin high", "bob", "alice high", "alice low", "admin low"]


def test_those_who_use_no_gpu_take_turns_too():
    queue = SimulatedQueue([host("a", 0, cpus=4)])
    jobs = [queue.submit(Needs(), 10, user=user) for user in ("alice", "bob") for _ in range(10)]
    queue.run_until(0)
    assert Counter(job.submission.user for job in jobs if job.assignments) == {"alice": 2, "bob": 2}


@pytest.mark.parametrize("time_limit", [0, 60])
@pytest.mark.parametrize("small_user", ["alice", "bob"])
@pytest.mark.parametrize(
    "large", [gpus(4), gpus(4, nodes=2), gpus(1, cpus=64), Needs(gpu=GpuRequest(all=True))]
)
def test_a_large_job_does_not_starve_among_small_ones(time_limit, small_user, large):
    queue = SimulatedQueue([host("a", 4), host("b", 4)])
    for number in range(8):
        queue.submit(gpus(cpus=2), 20 + number * 5, user=small_user, time_limit=time_limit)
    queue.run_until(1)
    job = queue.submit(large, 10, user="alice", time_limit=time_limit)
    for number in range(100):
        queue.submit(gpus(cpus=2), 30 + number % 7, user=small_user, time_limit=time_limit)
    queue.run_until(math.inf)
    assert job.start_time <= 60


def test_the_job_of_someone_who_always_uses_more_than_their_share_starts_when_it_is_overdue():
    queue = SimulatedQueue([host("a", 8, model="A100"), host("b", 2)])
    queue.submit(gpus("A100:8"), 100 * HOUR, user="alice")
    for number in range(100):
        queue.submit(gpus("H100"), HOUR + number, user="bob")
    queue.run_until(1)
    large = queue.submit(gpus("H100:2"), 10, user="alice")
    queue.run_until(20 * HOUR)
    assert fair_share.OVERDUE_HOURS * HOUR <= large.start_time < (fair_share.OVERDUE_HOURS + 2) * HOUR


def test_a_job_that_ends_in_time_fills_the_gap_and_no_other_does():
    queue = SimulatedQueue([host("a", 4)])
    queue.submit(gpus(1), 100, time_limit=100)
    large = queue.submit(gpus(4), 10)
    endless, long = queue.submit(gpus(), 5), queue.submit(gpus(), 5, time_limit=101)
    short = queue.submit(gpus(), 90, time_limit=100)
    queue.run_until(math.inf)
    assert (short.start_time, large.start_time, endless.start_time, long.start_time) == (0, 100, 110, 110)


def test_gpus_that_the_large_job_will_not_need_are_left_to_others():
    queue = SimulatedQueue([host("a", 4)])
    queue.submit(gpus(2), 100, time_limit=100)
    large, first, second = queue.submit(gpus(3), 10), queue.submit(gpus(), 500), queue.submit(gpus(), 500)
    queue.run_until(math.inf)
    assert (first.start_time, large.start_time, second.start_time) == (0, 100, 110)


def test_a_reservation_is_made_where_work_will_end_and_not_beside_a_service():
    queue = SimulatedQueue([serving("a", 4), host("b", 4)])
    for seconds in (10, 20, 30):
        queue.submit(gpus(instance_ids=["b"]), seconds)
    large, small = queue.submit(gpus(4), 10), queue.submit(gpus(), 100)
    queue.run_until(math.inf)
    assert (large.start_time, hosts_of(large), small.start_time, hosts_of(small)) == (30, ["b"], 0, ["a"])


def serving(name, count):
    made = host(name, count)
    holder = Holder(kind=HOLDER_KIND_PROJECT, name="web")
    made.usage.accelerators.add(accelerator_id=f"{name}-0", holders=[holder])
    return made


def test_behind_a_service_short_jobs_run_at_once_and_others_once_it_has_lasted():
    queue = SimulatedQueue([serving("a", 4)])
    queue.submit(gpus(4), 10)
    short, long = queue.submit(gpus(), 10, time_limit=900), queue.submit(gpus(), 10, time_limit=901)
    for hours in (11.9, 12.1):
        queue.run_until(hours * HOUR)
        queue.run_until(queue.now)
    assert (short.start_time, long.start_time) == (0, 12.1 * HOUR)


@pytest.mark.parametrize("large", [gpus(4), gpus(cpus=64), Needs(gpu=GpuRequest(all=True))])
@pytest.mark.parametrize(("hours", "is_kept_idle"), [(5, True), (7, False)])
def test_nothing_is_kept_idle_behind_a_job_that_has_run_for_long(large, hours, is_kept_idle):
    queue = SimulatedQueue([host("a", 4)])
    queue.submit(gpus(cpus=1), 100 * HOUR)
    queue.run_until(hours * HOUR)
    job = queue.submit(large, 10)
    small = [queue.submit(gpus(cpus=1), HOUR) for _ in range(400)]
    queue.run_until(queue.now)
    assert (small[0].start_time is None) == is_kept_idle
    queue.run_until(102 * HOUR)
    assert 100 * HOUR <= job.start_time <= 101 * HOUR


def test_a_large_job_does_not_starve_among_jobs_that_each_run_for_days():
    queue = SimulatedQueue([host("a", 4)])
    for hour in range(0, 1200, 12):
        queue.run_until(hour * HOUR)
        queue.submit(gpus(), 48 * HOUR, user="bob")
        if hour == 48:
            job = queue.submit(gpus(4), 10, user="alice")
    assert job.start_time - job.submit_time <= 3 * 48 * HOUR


def test_a_job_that_waits_for_other_hardware_holds_up_nobody():
    queue = SimulatedQueue([host("a", 1, model="A100"), host("b", 1)])
    jobs = [queue.submit(gpus(spec), 10) for spec in ("A100", "A100", "H100")]
    queue.run_until(math.inf)
    assert [job.start_time for job in jobs] == [0, 10, 0]


def test_a_users_urgent_job_goes_ahead_of_their_own_reservation():
    queue = SimulatedQueue([host("a", 2)])
    queue.submit(gpus(), 100, user="alice")
    queue.submit(gpus(2), 10, user="alice")
    queue.run_until(1)
    others = queue.submit(gpus(), 5, user="bob")
    queue.run_until(2)
    assert others.start_time is None
    urgent = queue.submit(gpus(), 5, user="alice", priority=1)
    queue.run_until(math.inf)
    assert urgent.start_time < 100


def test_allocate_run_and_deploy_do_not_jump_a_reservation():
    queue = SimulatedQueue([host("a", 4), host("b", 1, model="A100")])
    queue.submit(gpus("H100"), 100)
    large = queue.submit(gpus("H100:4"), 10, user="alice")
    queue.run_until(1)
    h100 = GpuRequest(spec="H100")
    *refused, granted = planner.plan(
        queue.snapshot(),
        [
            AllocationRequest("1", AllocateRequest(gpu=h100)),
            AllocationRequest("2", AllocateRequest(gpu=GpuRequest(accelerator_ids=["a-3"]))),
            ProjectRequest("3", Project(name="web", services=[service("web", h100)])),
            AllocationRequest("4", AllocateRequest()),
        ],
    )
    assert all(f"the reservation for {large.id} (alice)" in str(refusal) for refusal in refused), refused
    assert isinstance(granted, Decision) and granted.parts[0].host.name == "b"


def test_a_gpu_that_has_just_come_free_is_the_waiting_jobs():
    queue = SimulatedQueue([host("a", 1)])
    job = queue.submit(gpus(), 10)
    [refusal] = planner.plan(queue.snapshot(), [AllocationRequest("1", AllocateRequest())])
    assert f"held by {job.id}" in str(refusal)


def test_a_user_at_their_limit_waits_and_their_small_jobs_do_not_starve_their_large_one():
    queue = SimulatedQueue([host("a", 8)], [User(name="alice", max_gpus=2)])
    first, large = queue.submit(gpus(), 10, user="alice"), queue.submit(gpus(2), 10, user="alice")
    small, no_gpu = queue.submit(gpus(), 10, user="alice"), queue.submit(Needs(), 10, user="alice")
    bobs = queue.submit(gpus(7), 10, user="bob")
    queue.run_until(math.inf)
    assert [job.start_time for job in (first, large, small, no_gpu, bobs)] == [0, 10, 20, 0, 0]


def test_cpus_and_memory_are_counted():
    queue = SimulatedQueue([host("a", 8, cpus=8, memory_mib=1000)])
    by_cpus = [queue.submit(gpus(cpus=3), 10) for _ in range(3)]
    queue.run_until(math.inf)
    by_memory = [queue.submit(gpus(memory_mib=600), 10) for _ in range(2)]
    queue.run_until(math.inf)
    assert [job.start_time for job in (*by_cpus, *by_memory)] == [0, 0, 10, 20, 30]


def test_several_nodes_get_like_gpus():
    queue = SimulatedQueue([host("a", 2, model="A100"), host("b", 2), host("c", 2)])
    queue.submit(gpus(instance_ids=["c"]), 10)
    job = queue.submit(gpus(2, nodes=2), 10)
    queue.run_until(math.inf)
    assert (job.start_time, sorted(hosts_of(job))) == (10, ["b", "c"])


def test_real_work_does_not_spill_over_to_simulated_gpus():
    simulated = host("sim", 8)
    simulated.simulated, simulated.fleet = True, "simulated"
    queue = SimulatedQueue([host("a", 1), simulated])
    jobs = [queue.submit(needs, 10) for needs in (gpus(), gpus(), gpus(fleet="simulated"), gpus(4))]
    queue.run_until(math.inf)
    assert list(map(hosts_of, jobs)) == [["a"], ["a"], ["sim"], ["sim"]]


def test_estimates_come_true_and_stop_where_a_time_limit_is_missing():
    queue = SimulatedQueue([host("a", 2)])
    timed = [queue.submit(gpus(count), 100, time_limit=100) for count in (1, 1, 1, 1, 2, 1, 1)]
    endless, behind = queue.submit(gpus(2), 100), queue.submit(gpus(2), 100)
    queue.run_until(1)
    foreseen = estimates(queue)
    queue.run_until(math.inf)
    assert foreseen == {job.id: job.start_time for job in (*timed[2:], endless)}
    assert behind.id not in foreseen


JOBS = st.tuples(
    st.integers(0, 30),
    st.builds(gpus, st.integers(1, 4), nodes=st.integers(1, 2), cpus=st.sampled_from([0, 0, 1, 5]))
    | st.builds(Needs, memory_mib=st.sampled_from([0, 400, 1000])),
    st.integers(1, 50),
    st.sampled_from(["", "alice", "bob"]),
    st.sampled_from([0, 50, 80]),
    st.integers(-1, 1),
)


@given(st.lists(JOBS, max_size=25))
def test_every_job_runs_and_nothing_is_overbooked(asked):
    fleet = [host(name, 4, cpus=8, memory_mib=1000) for name in "abc"]
    queue = SimulatedQueue(fleet, [User(name="alice", max_gpus=8)])
    for pause, needs, seconds, user, time_limit, priority in asked:
        queue.run_until(queue.now + pause)
        queue.submit(needs, seconds, user=user, time_limit=time_limit, priority=priority)
    queue.run_until(math.inf)
    jobs = list(queue.jobs.values())
    assert all(len(set(hosts_of(job))) == job.submission.needs.nodes for job in jobs)
    for moment in {job.start_time for job in jobs}:
        running = [
            one for job in jobs if 0 <= moment - job.start_time < job.seconds for one in job.assignments
        ]
        ids = list(itertools.chain.from_iterable(one.accelerator_ids for one in running))
        assert len(ids) == len(set(ids))
        assert sum(len(one.accelerator_ids) for one in running if one.user == "alice") <= 8
        by_host = defaultdict(list)
        for assignment in running:
            by_host[assignment.instance_id].append(assignment)
        for on_host in by_host.values():
            assert sum(one.cpus for one in on_host) <= 8 and sum(one.memory_mib for one in on_host) <= 1000


def with_models(name, *models):
    made = host(name, len(models))
    for accelerator, model in zip(made.info.accelerators, models, strict=True):
        accelerator.name = model
    return made


HOSTS = st.lists(st.lists(st.sampled_from(["H100", "A100", "T4"]), max_size=4), min_size=1, max_size=3)
REQUESTS = st.builds(
    GpuRequest, spec=st.sampled_from(["", "2", "2..3", "H100", "A100,T4:2"]), all=st.booleans()
)


@given(HOSTS, REQUESTS, st.integers(1, 2), st.sampled_from([None, 2, 4]), st.sampled_from([0, 1, 2]))
def test_a_job_is_accepted_exactly_if_it_starts_on_an_idle_fleet(models, request, nodes, max_gpus, blocks):
    fleet = [with_models(f"h{number}", *names) for number, names in enumerate(models)]
    for instance in fleet:
        instance.blocks = blocks
    queue = SimulatedQueue(fleet, [User(name="alice", max_gpus=max_gpus)])
    job = queue.submit(Needs(gpu=request, nodes=nodes), 10, user="alice")
    is_accepted = queue.snapshot().queue.fit(job.submission.needs, "alice").is_possible()
    queue.run_until(0)
    assert bool(job.assignments) == is_accepted


def test_all_the_gpus_of_a_host_with_two_models_are_reserved():
    queue = SimulatedQueue([with_models("a", "H100", "H100", "A100", "A100")])
    for number in range(100):
        queue.submit(gpus(), 100 + number * 7, user="bob")
    queue.run_until(1)
    job = queue.submit(Needs(gpu=GpuRequest(all=True)), 10, user="alice")
    queue.run_until(HOUR)
    assert (job.start_time, len(job.assignments[0].accelerator_ids)) == (121, 4)


def test_one_persons_many_kinds_of_job_do_not_use_up_the_reservations():
    queue = SimulatedQueue([host("a", 4), host("busy", 0, cpus=1)])
    for number in range(100):
        queue.submit(Needs(instance_ids=["busy"], memory_mib=100 + number), 9 * HOUR, user="alice")
        queue.submit(gpus(), 100 + number * 7, user="chen")
    queue.run_until(1)
    job = queue.submit(gpus(4), 10, user="bob")
    queue.run_until(HOUR)
    assert job.start_time == 121


@pytest.mark.parametrize("count", [1, 4])
def test_an_owner_gets_one_overdue_turn_in_six_hours_whatever_else_of_theirs_waits(count):
    closed = host("closed", 1, model="T4")
    closed.usage.cordon_reason = "repairs"
    queue = SimulatedQueue([host("a", 4), host("b", 8, model="A100"), closed], [User(name="bob", shares=100)])
    queue.submit(gpus("A100:8"), 100 * HOUR, user="alice")
    for number in range(150):
        queue.submit(gpus("H100"), HOUR + number, user="bob")
    queue.run_until(1)
    queue.submit(gpus("T4"), 10, user="alice")
    jobs = [queue.submit(gpus(f"H100:{count}"), 10, user="alice") for _ in range(10)]
    queue.run_until(23 * HOUR)
    assert sum(job.start_time is not None for job in jobs) == 3


def test_a_users_job_that_waits_for_one_host_does_not_keep_their_others_from_an_idle_one():
    queue = SimulatedQueue([host("a", 2), host("b", 1)], [User(name="bob", max_gpus=2)])
    queue.submit(gpus(2), 100)
    queue.run_until(1)
    large, small = queue.submit(gpus(2), 10, user="bob"), queue.submit(gpus(), 10, user="bob")
    queue.run_until(math.inf)
    assert (large.start_time, small.start_time) == (100, 1)
