"""Derives an execution's state and ending from its Job and its pod. It does no I/O."""

import copy
from datetime import timedelta

from gpufleet.common.v1 import execution_pb2 as api
from gpufleet.common.v1.execution_pb2 import Execution
from gpufleet_kubernetes import refusals
from gpufleet_kubernetes.jobs.objects import Job, Pod

# The deadline that has a kubelet stop a pod at once. Unlike a deletion, it leaves the log.
STOPPING_DEADLINE = 1
_HOPELESS_IMAGE = ("InvalidImageName", "ErrImageNeverPull")
_BAD_IMAGE = (
    *_HOPELESS_IMAGE,
    "ErrImagePull",
    "ImagePullBackOff",
    "ImageInspectError",
    "RegistryUnavailable",
)
_BAD_CONTAINER = ("CreateContainerConfigError", "CreateContainerError")
# As a kubelet says of a pod that does not fit after all, such as `OutOfcpu`.
_TURNED_DOWN = ("OutOf", "NodeAffinity")
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def progress(before: Execution, job: Job | None, pod: Pod | None, why_no_pod: str) -> Execution:
    """The state of one that has not ended. It is never behind `before`."""
    after = copy.deepcopy(before)
    after.state = max(after.state, api.EXECUTION_STATE_STARTING)
    if pod:
        after.node = pod.node or after.node
    if pod and pod.has_started and after.state != api.EXECUTION_STATE_RUNNING:
        after.state = api.EXECUTION_STATE_RUNNING
        if time := pod.start_time or pod.accept_time:
            after.start_time.FromDatetime(time)
        else:
            after.start_time.GetCurrentTime()
        if pod.accept_time and pod.deadline_seconds and not (job and job.stop):
            after.expire_time.FromDatetime(pod.accept_time + timedelta(seconds=pod.deadline_seconds))
    after.message = _message(job, pod, why_no_pod)
    return after


def obstacle(pod: Pod) -> tuple[str, bool] | None:
    """Why the kubelet cannot start the pod's container, and whether it is clear that it never will."""
    if not (waiting := pod.waiting) or pod.has_started:
        return None
    if waiting.reason in _BAD_IMAGE:
        is_final = waiting.reason in _HOPELESS_IMAGE or refusals.is_final_for_image(waiting.message)
        return f"Its image cannot be pulled: {waiting}.", is_final
    if waiting.reason in _BAD_CONTAINER:
        return f"Its container cannot be created: {waiting}.", False
    return None


def ended(before: Execution, job: Job | None, pod: Pod | None) -> Execution:
    """Call it once nothing of it can run. `pod` is as it was last seen."""
    after = progress(before, job, pod, "")
    after.state = api.EXECUTION_STATE_ENDED
    code = pod.exit_code if pod and pod.is_terminal else job.exit_code if job else None
    after.ending, after.message = _ending(job, pod, code)
    if pod and pod.terminated and pod.terminated.reason in ("StartError", "ContainerCannotRun"):
        # The runtime's words quote the command, which not everyone may see.
        is_missing = any(words in pod.terminated.message for words in ("not found", "no such file"))
        code = _NOT_FOUND if is_missing else _NOT_EXECUTABLE
        after.message = f"Its program could not be {'found' if is_missing else 'started'}."
    if code is not None:
        after.exit_code = code
    if pod and pod.end_time:
        after.end_time.FromDatetime(pod.end_time)
    else:
        after.end_time.GetCurrentTime()
    return after


def _ending(job: Job | None, pod: Pod | None, code: int | None) -> tuple[api.Ending.ValueType, str]:
    # Until a pod has ended by itself, its deletion is what ends it, even if its program then exits with 0.
    was_deleted = bool(pod and pod.delete_time and not (pod.end_time and pod.end_time < pod.delete_time))
    was_cut_short = not pod or not pod.is_terminal or was_deleted or pod.deadline_seconds == STOPPING_DEADLINE
    if job and job.stop and (was_cut_short or (pod and not pod.has_started)):
        return (api.ENDING_STOPPED, "") if pod and pod.has_started else (job.stop.ending, job.stop.message)
    if pod and pod.status and pod.status.reason == "DeadlineExceeded":
        return (
            api.ENDING_TIMED_OUT,
            "" if pod.has_started else "Its time was up before its container started.",
        )
    if pod and pod.disruption:
        return api.ENDING_HOST_FAILED, f"Kubernetes ended its pod: {pod.status or pod.disruption}."
    if was_deleted:
        return api.ENDING_HOST_FAILED, f"Its {'pod' if job else 'Job'} was deleted."
    if not pod or not pod.is_terminal:
        if code is None:
            return api.ENDING_HOST_FAILED, f"Its {'pod' if job else 'Job'} was deleted."
        return api.ENDING_EXITED, "Its pod has since been deleted, with its log."
    if pod.terminated and pod.terminated.reason == "OOMKilled" and code:
        return api.ENDING_OUT_OF_MEMORY, "It was killed, as it ran out of memory."
    if pod.status and pod.status.reason.startswith(_TURNED_DOWN) and not (pod.has_started or pod.waiting):
        return api.ENDING_BUSY, f"Its node turned its pod down: {pod.status}."
    if pod.status:
        return api.ENDING_HOST_FAILED, f"Kubernetes ended its pod: {pod.status}."
    if code is None:
        return api.ENDING_HOST_FAILED, "Its node has lost its container."
    return api.ENDING_EXITED, ""


def _message(job: Job | None, pod: Pod | None, why_no_pod: str) -> str:
    if not pod:
        if job and job.is_suspended and not job.stop:
            return "Its Job is suspended."
        return (
            f"Kubernetes cannot create its pod yet: {why_no_pod}."
            if why_no_pod
            else "Its pod is being created."
        )
    if pod.is_terminal:
        return ""
    if pod.delete_time or (job and job.stop):
        return f"Its pod {pod.name} is being stopped, and may run until its node says that it has."
    if pod.has_started:
        return ""
    if not pod.node:
        return (
            f"Its pod waits for a node: {pod.unscheduled}."
            if pod.unscheduled
            else "Its pod waits for a node."
        )
    if found := obstacle(pod):
        return found[0]
    if pod.is_accepted:
        return "Its image is being pulled, and its container created."
    return "Its pod is bound to a node, whose kubelet has not started it yet."
