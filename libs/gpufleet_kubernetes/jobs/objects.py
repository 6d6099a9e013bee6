"""Reads what gpufleet needs of its Jobs, of their pods, and of the events about them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from gpufleet.common.v1.execution_pb2 import Execution
from gpufleet_accelerators.problems import excerpt
from gpufleet_kubernetes import fields, pods
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.jobs import marks

_MAX_QUOTE = 400
_FINISHING = ("Complete", "Failed", "FailureTarget", "SuccessCriteriaMet")


@dataclass(frozen=True, slots=True)
class Job:
    """One execution's Job. See `marks` for its annotations."""

    uid: str
    version: str
    fleet_uid: str
    asked: Execution
    stop: Execution | None
    ended: Execution | None
    is_released: bool
    is_acknowledged: bool
    is_suspended: bool
    # It has been told to make no pod.
    is_halted: bool
    # Its controller has said that it will make no further pod.
    is_finished: bool
    # As its controller has noted it.
    exit_code: int | None

    @property
    def is_preparing(self) -> bool:
        return not (self.is_released or self.stop)


@dataclass(frozen=True, slots=True)
class Cause:
    """A reason for programs, and a message without its full stop."""

    reason: str
    message: str

    def __str__(self) -> str:
        return self.message or self.reason


@dataclass(frozen=True, slots=True)
class Pod:
    """One execution's pod."""

    name: str
    version: str
    asked: Execution
    node: str
    phase: str
    grace_seconds: int
    deadline_seconds: int | None
    # When a kubelet took it on. Its deadline counts from then.
    accept_time: datetime | None
    # Whether a kubelet has ever reported on it.
    is_accepted: bool
    has_started: bool
    start_time: datetime | None
    end_time: datetime | None
    exit_code: int | None
    # When its deletion was asked for.
    delete_time: datetime | None
    # Its deletion waits for no kubelet.
    is_forced: bool
    # Of the pod as a whole, such as `Evicted`.
    status: Cause | None
    unscheduled: Cause | None
    disruption: Cause | None
    # Of its container.
    waiting: Cause | None
    terminated: Cause | None

    @property
    def is_terminal(self) -> bool:
        return self.phase in pods.FINISHED_PHASES

    @property
    def may_run(self) -> bool:
        return not (self.is_terminal or self.is_forced)


@dataclass(frozen=True, slots=True)
class FailedCreate:
    """Why a Job's controller could not create its pod."""

    job_name: str
    job_uid: str
    message: str


def job_of(item: Object) -> Job | None:
    metadata, spec = fields.section(item, "metadata"), fields.section(item, "spec")
    labels, annotations = fields.section(metadata, "labels"), fields.section(metadata, "annotations")
    asked = marks.read(annotations.get(marks.ASKED))
    if not asked or asked.id != metadata.get("name"):
        return None
    finishing = {kind: cause for kind in _FINISHING if (cause := _condition(item, kind, "True"))}
    code = re.search(r"failed with exit code ([0-9]{1,3}) ", " ".join(map(str, finishing.values())))
    return Job(
        uid=fields.text(metadata.get("uid")),
        version=fields.text(metadata.get("resourceVersion")),
        fleet_uid=fields.text(labels.get(marks.FLEET)),
        asked=asked,
        stop=marks.read(annotations.get(marks.STOP)),
        ended=marks.read(annotations.get(marks.ENDED)),
        is_released=marks.RELEASED in annotations,
        is_acknowledged=marks.ACKNOWLEDGED in labels,
        is_suspended=spec.get("suspend") is True,
        is_halted=spec.get("parallelism") == 0,
        is_finished=bool(finishing),
        exit_code=int(code[1]) if code else 0 if fields.section(item, "status").get("succeeded") else None,
    )


def pod_of(item: Object) -> Pod | None:
    metadata, spec, status = (fields.section(item, key) for key in ("metadata", "spec", "status"))
    if not (asked := marks.read(fields.section(metadata, "annotations").get(marks.ASKED))):
        return None
    # A webhook may have added others.
    containers = fields.entries(status, "containerStatuses")
    own = next((entry for entry in containers if entry.get("name") == marks.CONTAINER), {})
    waiting, running, terminated = (
        fields.section(own, "state", key) for key in ("waiting", "running", "terminated")
    )
    if terminated.get("reason") == "ContainerStatusUnknown":
        # The kubelet has made up its status.
        terminated = {}
    phase, grace = fields.text(status.get("phase")), _number(metadata.get("deletionGracePeriodSeconds"))
    deletion = _time(metadata.get("deletionTimestamp"))
    return Pod(
        name=fields.text(metadata.get("name")),
        version=fields.text(metadata.get("resourceVersion")),
        asked=asked,
        node=fields.text(spec.get("nodeName")),
        phase=phase,
        grace_seconds=_number(spec.get("terminationGracePeriodSeconds")) or 0,
        deadline_seconds=_number(spec.get("activeDeadlineSeconds")),
        accept_time=_time(status.get("startTime")),
        is_accepted=bool(containers or status.get("startTime") or phase == "Running"),
        has_started=bool(running or terminated) or phase in ("Running", "Succeeded"),
        start_time=_time((running or terminated).get("startedAt")),
        end_time=_time(terminated.get("finishedAt")),
        exit_code=0 if phase == "Succeeded" else _number(terminated.get("exitCode")),
        delete_time=deletion and deletion - timedelta(seconds=grace or 0),
        is_forced=bool(deletion) and not grace,
        status=_cause(status),
        unscheduled=_condition(item, "PodScheduled", "False"),
        disruption=_condition(item, "DisruptionTarget", "True"),
        waiting=_cause(waiting),
        terminated=_cause(terminated),
    )


def failed_create_of(event: Object) -> FailedCreate:
    job, message = fields.texts(fields.section(event, "involvedObject")), str(_cause(event) or "")
    return FailedCreate(job.get("name", ""), job.get("uid", ""), message.removeprefix("Error creating: "))


def _condition(item: Object, kind: str, status: str) -> Cause | None:
    for condition in fields.entries(fields.section(item, "status"), "conditions"):
        if (condition.get("type"), condition.get("status")) == (kind, status):
            return _cause(condition) or Cause(kind, "")
    return None


def _cause(parent: Object) -> Cause | None:
    reason, message = fields.text(parent.get("reason")), parent.get("message")
    said = excerpt(message, _MAX_QUOTE).rstrip(".") if isinstance(message, str) else ""
    return Cause(reason, said) if reason or said else None


def _number(value: object) -> int | None:
    return value if isinstance(value, int) and abs(value) < 2**31 else None


def _time(value: object) -> datetime | None:
    """A container that could not be started has the year 1970."""
    try:
        time = datetime.fromisoformat(fields.text(value))
    except ValueError:
        return None
    return time.astimezone(UTC) if 2000 <= time.year < 9000 else None
