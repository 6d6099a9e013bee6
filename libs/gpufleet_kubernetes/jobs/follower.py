"""Follows one fleet's Jobs and pods, stops those that are to stop, and records how each has ended."""

import asyncio
import contextlib
import copy
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field

from gpufleet.common.v1 import execution_pb2 as api
from gpufleet.common.v1.execution_pb2 import Execution
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet_kubernetes import mirror, refusals
from gpufleet_kubernetes.connection import connect
from gpufleet_kubernetes.jobs import marks, objects, states
from gpufleet_kubernetes.jobs.namespace import Namespace
from gpufleet_kubernetes.jobs.objects import FailedCreate, Job, Pod
from gpufleet_kubernetes.watched import Watched
from gpufleet_rpc import errors, lifecycle, logs

# How long a pull that may yet succeed goes on failing, before the job is refused.
PULL_SECONDS = 60.0
# How long a kubelet has to answer for a deleted pod that it has never reported on.
UNCLAIMED_SECONDS = 5.0
# How long after its grace period a pod that has not stopped is deleted.
OVERDUE_SECONDS = 30.0
# How long a Job may stay half made.
ABANDONED_SECONDS = 600.0
# How long a pod's binding is held back, if the instance of its node does not show it.
UNCOUNTED_SECONDS = 3.0
_TICK_SECONDS = 1.0
_SHORTEST_RETRY_SECONDS = 0.2
_STEPS_AT_ONCE = 8

_Step = Callable[[Namespace], Awaitable[None]]

log = logs.logger("inventory")


@dataclass
class _Tracked:
    # It is reported once it has a state.
    execution: Execution
    # As it was last seen, even if it is gone.
    pod: Pod | None = None
    why_no_pod: str = ""
    is_acknowledged: bool = False
    # Why its last step failed, and when to try again.
    failure: str = ""
    retry_time: float = 0.0
    # By this replica's own clock, as the cluster's may differ.
    _since: dict[str, float] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.execution.state == api.EXECUTION_STATE_ENDED

    def has_lasted(self, what: str, seconds: float) -> bool:
        """Counts from the first time that it is asked."""
        return time.monotonic() - self._since.setdefault(what, time.monotonic()) >= seconds


class Follower:
    """Reports a fleet's executions as a shim reports its own."""

    def __init__(
        self,
        cluster: KubernetesCluster,
        fleet_uid: str,
        on_change: Callable[[], None],
        is_counted: Callable[[Pod], bool],
    ) -> None:
        """`is_counted` tells whether the instance of a pod's node shows what the pod holds."""
        # Why the executions are unknown.
        self.failure = "Its Jobs have not been listed yet."
        self._cluster, self._fleet_uid, self._on_change = cluster, fleet_uid, on_change
        own, namespace = f"{marks.FLEET}={fleet_uid}", cluster.namespace
        unacknowledged = {"labelSelector": f"{own},!{marks.ACKNOWLEDGED}"}
        self._jobs = Watched[Job]("jobs", objects.job_of, self._note_job, unacknowledged, namespace)
        self._pods = Watched[Pod]("pods", objects.pod_of, self._note_pod, {"labelSelector": own}, namespace)
        failed = {"fieldSelector": "involvedObject.kind=Job,reason=FailedCreate"}
        self._events = Watched("events", objects.failed_create_of, self._note_event, failed, namespace)
        self._tracked: dict[str, _Tracked] = {}
        self._reported: dict[str, Execution] = {}
        self._is_counted = is_counted
        self._uncounted: set[str] = set()
        self._has_news = asyncio.Event()

    def executions(self) -> Mapping[str, Execution] | None:
        return None if self.failure else dict(self._reported)

    def has_ended(self, execution_id: str) -> bool:
        return execution_id in self._tracked and self._tracked[execution_id].has_ended

    def acknowledge(self, execution_id: str) -> None:
        if tracked := self._tracked.get(execution_id):
            tracked.is_acknowledged = True
            self._refresh(tracked)

    def note_stop(self, execution_id: str) -> None:
        """It is to be reported again, even if it was acknowledged."""
        if tracked := self._tracked.get(execution_id):
            tracked.is_acknowledged = False
            self._refresh(tracked)

    def note_unmade(
        self, execution_id: str, job_id: str, ending: api.Ending.ValueType, message: str = ""
    ) -> None:
        """Reports the ending of one for which the cluster takes no Job. Only this replica knows of it."""
        unmade = Execution(id=execution_id, job_id=job_id, ending=ending, message=message)
        if not (tracked := self._track(unmade)).execution.state:
            unmade.state = api.EXECUTION_STATE_ENDED
            unmade.end_time.GetCurrentTime()
            tracked.execution = unmade
            self._refresh(tracked)

    def note_instances(self) -> None:
        """Call it when instances have changed."""
        ids, self._uncounted = self._uncounted, set()
        for tracked in filter(None, map(self._tracked.get, ids)):
            self._refresh(tracked)

    async def follow(self) -> None:
        """Until cancelled."""
        pause = _SHORTEST_RETRY_SECONDS
        while True:
            started = time.monotonic()
            try:
                await self._attempt()
            except errors.GpufleetError as error:
                self._set_failure(str(error))
            except Exception as error:
                # Its text is left out, as nobody knows whether it quotes a credential.
                log.error("following a cluster's jobs failed", error=type(error).__name__)
                self._set_failure("Following its Jobs failed in a way that gpufleet does not know.")
            if time.monotonic() - started > 2 * mirror.LONGEST_RETRY_SECONDS:
                pause = _SHORTEST_RETRY_SECONDS
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, mirror.LONGEST_RETRY_SECONDS)

    async def _attempt(self) -> None:
        async with contextlib.aclosing(await connect(self._cluster)) as client:
            kinds = (self._jobs, self._pods, self._events)
            for watched in kinds:
                watched.refusal = ""
                await watched.load(client)
            self._note_all()
            tasks = [
                asyncio.create_task(watched.follow(client, mirror.LONGEST_RETRY_SECONDS)) for watched in kinds
            ]
            tasks.append(asyncio.create_task(self._tend(Namespace(client, self._cluster, self._fleet_uid))))
            try:
                ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                ended.pop().result()
            finally:
                await lifecycle.abort(*tasks)

    def _set_failure(self, failure: str) -> None:
        if failure != self.failure:
            self.failure = failure
            if failure:
                log.warning("a cluster's jobs are unknown", namespace=self._cluster.namespace, reason=failure)
            self._on_change()

    def _note_all(self) -> None:
        for job in self._jobs.snapshot() or ():
            self._track(job.asked)
        for pod in self._pods.snapshot() or ():
            self._note_pod(pod)
        for event in self._events.snapshot() or ():
            self._note_event(event)
        for tracked in list(self._tracked.values()):
            self._refresh(tracked)
        self._set_failure(self._jobs.refusal or self._pods.refusal)

    def _note_job(self, job: Job | None) -> None:
        if job is None:
            self._note_all()
        elif job.asked.id in self._tracked or self._jobs.get(job.asked.id):
            self._refresh(self._track(job.asked))

    def _note_pod(self, pod: Pod | None) -> None:
        if pod is None:
            self._note_all()
            return
        # A pod may outlive its Job. One that is over, and has no Job here, was acknowledged.
        current = self._pods.get(pod.name)
        if pod.asked.id in self._tracked or (current and current.may_run):
            tracked = self._track(pod.asked)
            tracked.pod = _newest(tracked.pod, pod)
            self._refresh(tracked)

    def _note_event(self, event: FailedCreate | None) -> None:
        if event is None:
            self._note_all()
        elif (job := self._jobs.get(event.job_name)) and job.uid == event.job_uid:
            tracked = self._track(job.asked)
            tracked.why_no_pod = event.message
            self._refresh(tracked)

    def _track(self, execution: Execution) -> _Tracked:
        if execution.id not in self._tracked:
            tracked = self._tracked[execution.id] = _Tracked(copy.deepcopy(execution))
            # Each kind has a watch of its own, so its event may have come first.
            job = self._jobs.get(execution.id)
            for event in self._events.snapshot() or ():
                if job and event.job_uid == job.uid:
                    tracked.why_no_pod = event.message
        return self._tracked[execution.id]

    def _refresh(self, tracked: _Tracked) -> None:
        execution_id = tracked.execution.id
        job = self._jobs.get(execution_id)
        if job and job.ended and not tracked.has_ended:
            tracked.execution = job.ended
        elif self._is_ahead_of_its_node(tracked):
            self._uncounted.add(execution_id)
        # Until its Job is released it is not reported, so that the queue goes on starting it.
        elif not tracked.has_ended and (tracked.pod or (job and job.is_released)):
            tracked.execution = states.progress(tracked.execution, job, tracked.pod, tracked.why_no_pod)
            tracked.execution.message = tracked.failure or tracked.execution.message
        if tracked.is_acknowledged and not job:
            self._tracked.pop(execution_id, None)
        before = self._reported.pop(execution_id, None)
        if tracked.execution.state and not tracked.is_acknowledged:
            self._reported[execution_id] = tracked.execution
        if before != self._reported.get(execution_id):
            self._on_change()
        self._has_news.set()

    def _is_ahead_of_its_node(self, tracked: _Tracked) -> bool:
        """Once its node is reported, the planner expects that instance to show its accelerators as taken."""
        pod, execution = tracked.pod, tracked.execution
        if not (pod and pod.node and pod.may_run and execution.accelerator_ids) or execution.node:
            return False
        return not (self._is_counted(pod) or tracked.has_lasted("uncounted", UNCOUNTED_SECONDS))

    async def _tend(self, namespace: Namespace) -> None:
        limit = asyncio.Semaphore(_STEPS_AT_ONCE)

        async def take(tracked: _Tracked, step: _Step) -> None:
            async with limit:
                try:
                    await step(namespace)
                    failure = ""
                except errors.GpufleetError as error:
                    failure, tracked.retry_time = str(error), time.monotonic() + _TICK_SECONDS
            if failure != tracked.failure:
                tracked.failure = failure
                self._refresh(tracked)

        while True:
            self.note_instances()
            self._has_news.clear()
            async with asyncio.TaskGroup() as group:
                for tracked, step in self._due():
                    group.create_task(take(tracked, step))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS if self._tracked else None):
                    await self._has_news.wait()
            # Lets the watches show what the steps have done, and bounds the work of a busy namespace.
            await asyncio.sleep(0.05)

    def _due(self) -> Iterable[tuple[_Tracked, _Step]]:
        ready = (tracked for tracked in self._tracked.values() if tracked.retry_time <= time.monotonic())
        return [] if self.failure else [(tracked, step) for tracked in ready if (step := self._step(tracked))]

    def _step(self, tracked: _Tracked) -> _Step | None:
        """What is to be done next, by what the watches show."""
        if tracked.has_ended:
            return None
        execution_id = tracked.execution.id
        job, pod = self._jobs.get(execution_id), tracked.pod and self._pods.get(tracked.pod.name)
        if _is_over(job, pod, had_pod=bool(tracked.pod)):
            return lambda namespace: self._conclude(namespace, tracked)
        if job and not job.stop and (verdict := _verdict(tracked, job, pod)):
            return lambda namespace: namespace.mark_stop(execution_id, verdict)
        if job and job.stop and not job.is_halted and not (pod and pod.has_started):
            return lambda namespace: namespace.halt(execution_id)
        return _stopping_step(tracked, pod) if pod and job and job.stop else None

    async def _conclude(self, namespace: Namespace, tracked: _Tracked) -> None:
        """Either watch may lag behind the other, so it reads both afresh, and the pod last."""
        execution_id = tracked.execution.id
        job, pod = await namespace.job(execution_id), await namespace.pod(execution_id)
        if job and job.ended:
            tracked.execution = job.ended
        elif tracked.has_ended or not _is_over(job, pod, had_pod=bool(tracked.pod)):
            return
        elif not (job or pod or tracked.execution.state):
            # It was withdrawn before it was released.
            self._tracked.pop(execution_id, None)
        else:
            ended = states.ended(tracked.execution, job, _newest(tracked.pod, pod) if pod else tracked.pod)
            await namespace.delete_secrets(execution_id)
            if job:
                await namespace.mark_ended(ended, halt=not (job.is_finished or (pod and pod.is_terminal)))
            tracked.execution = ended
        self._refresh(tracked)


def _newest(known: Pod | None, seen: Pod) -> Pod:
    """What happens to a pod after it has ended, such as its deletion, says nothing of how it ended."""
    return known if known and known.is_terminal and known.name == seen.name else seen


def _is_over(job: Job | None, pod: Pod | None, *, had_pod: bool) -> bool:
    """Whether nothing of it runs, or can come to. A Job makes no second pod."""
    if pod:
        return not pod.may_run
    return had_pod or not job or job.is_finished or bool(job.stop and not job.is_released)


def _verdict(tracked: _Tracked, job: Job, pod: Pod | None) -> Execution | None:
    """The ending of one that will never start. Kubernetes itself would try for ever."""
    if not job.is_released and tracked.has_lasted("unreleased", ABANDONED_SECONDS):
        return Execution(ending=api.ENDING_BUSY, message="Its start was broken off.")
    if not pod and refusals.is_final_for_pod(tracked.why_no_pod):
        return Execution(
            ending=api.ENDING_REFUSED, message=f"Kubernetes refuses its pod: {tracked.why_no_pod}."
        )
    if pod and (found := states.obstacle(pod)):
        message, is_final = found
        if is_final or tracked.has_lasted("obstacle", PULL_SECONDS):
            return Execution(ending=api.ENDING_REFUSED, message=message)
    return None


def _stopping_step(tracked: _Tracked, pod: Pod) -> _Step | None:
    if pod.delete_time:
        if not pod.is_accepted and tracked.has_lasted("unclaimed", UNCLAIMED_SECONDS):
            return lambda namespace: namespace.delete_pod(pod, by_force=True)
        return None
    if pod.has_started and pod.deadline_seconds != states.STOPPING_DEADLINE:
        return lambda namespace: namespace.expire(pod)
    if not pod.has_started or tracked.has_lasted("expired", pod.grace_seconds + OVERDUE_SECONDS):
        return lambda namespace: namespace.delete_pod(pod)
    return None
