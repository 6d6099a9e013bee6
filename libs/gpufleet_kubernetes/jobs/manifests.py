"""Builds an execution's Job, and the objects that the Job owns."""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpufleet.common.v1.execution_pb2 import ENDING_UNKNOWN, Execution
from gpufleet.common.v1.project_pb2 import RegistryCredential
from gpufleet.shim.v1.execution_service_pb2 import StartExecutionRequest
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.jobs import marks, settings
from gpufleet_kubernetes.jobs.placement import Demand

# How long a finished Job stays, with its pod and its log, once the inventory has stored how it ended.
RETENTION_SECONDS = 7 * 24 * 3600
UNACKNOWLEDGED_SECONDS = 30 * 24 * 3600
_DEFAULT_GRACE_SECONDS = 30
_MAX_DEADLINE_SECONDS = 2**31 - 1
_MASTER_PORT = 29500
_HUB = {"docker.io": "https://index.docker.io/v1/"}
_CLAIM = "accelerators"
# A vendor's runtime gives a container the devices that these name, whatever its pod was allocated.
_DEVICE_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES", "HABANA_VISIBLE_DEVICES")
# With these, the Job's own status has the exit code, should its pod be deleted unseen.
_FAILURE_RULES = (
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}},
)


class Manifests:
    """The objects of one execution. Raises FailedPreconditionError if it cannot be a pod."""

    def __init__(self, fleet_uid: str, request: StartExecutionRequest, demand: Demand | None) -> None:
        self._request, self._demand = request, demand
        self._settings = settings.of(request.spec, is_user=request.requester.HasField("user"))
        self._logins = _logins(request.spec.container.credentials)
        self._asked = Execution(
            id=request.id,
            job_id=request.job_id,
            owner=request.owner,
            user=request.requester.user.name,
            accelerator_ids=request.accelerator_ids,
            cpus=request.spec.cpus or (0 if demand else 1),
            memory_mib=request.spec.memory_mib,
            master_port=request.master_port or _MASTER_PORT,
            image=self._settings.container["image"],
        )
        self._fleet_uid = fleet_uid

    def job(self, constraints: Object) -> Object:
        """It is suspended, as what it owns can only be made after it."""
        return _job(self._fleet_uid, self._asked, None, {**self._pod(), **constraints}, suspend=True)

    def secrets(self, job_uid: str) -> Iterator[Object]:
        for_environment, for_logins = marks.secret_names(self._asked.id)
        yield self._secret(for_environment, job_uid, "Opaque", self._environment())
        if self._logins:
            data = {".dockerconfigjson": json.dumps({"auths": self._logins})}
            yield self._secret(for_logins, job_uid, "kubernetes.io/dockerconfigjson", data)

    def claim_template(self, job_uid: str, version: str) -> Object:
        assert self._demand
        wish = {"deviceClassName": self._demand.resource, "count": self._demand.count}
        request = {"name": _CLAIM, **(wish if version == "v1beta1" else {"exactly": wish})}
        return {
            "metadata": self._owned(self._asked.id, job_uid),
            "spec": {"spec": {"devices": {"requests": [request]}}},
        }

    def _pod(self) -> dict[str, Any]:
        spec = self._request.spec
        for_environment, for_logins = marks.secret_names(self._asked.id)
        container = {
            **self._settings.container,
            "name": marks.CONTAINER,
            "envFrom": [{"secretRef": {"name": for_environment}}],
            "resources": self._resources(),
        }
        grace = spec.grace.ToTimedelta().total_seconds() if spec.HasField("grace") else _DEFAULT_GRACE_SECONDS
        pod = {
            **self._settings.pod,
            "containers": [container],
            "terminationGracePeriodSeconds": math.ceil(grace),
        }
        # On the pod and not the Job, whose deadline counts the wait for a node, and deletes the log.
        if (limit := spec.time_limit.ToTimedelta().total_seconds()) > 0:
            pod["activeDeadlineSeconds"] = min(math.ceil(limit), _MAX_DEADLINE_SECONDS)
        if self._logins:
            pod["imagePullSecrets"] = [{"name": for_logins}]
        if self._demand and self._demand.needs_claim:
            pod["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": self._asked.id}]
        return pod

    def _resources(self) -> Object:
        spec, demand = self._request.spec, self._demand
        requests, limits = {}, {}
        if self._asked.cpus:
            requests["cpu"] = f"{max(1, round(self._asked.cpus * 1000))}m"
        if spec.memory_mib:
            requests["memory"] = f"{spec.memory_mib}Mi"
        if not spec.may_exceed:
            limits = {name: amount for name, amount in requests.items() if name != "cpu" or spec.cpus}
        if demand and demand.needs_claim:
            return {"requests": requests, "limits": limits, "claims": [{"name": _CLAIM}]}
        accelerators = {demand.resource: str(demand.count)} if demand else {}
        return {"requests": requests | accelerators, "limits": limits | accelerators}

    def _environment(self) -> dict[str, str]:
        given = self._settings.environment | dict(self._request.variables)
        variables = {name: value for name, value in given.items() if name not in _DEVICE_VARIABLES}
        if not self._demand or self._demand.vendor != "nvidia":
            # CUDA images set it to `all`.
            variables["NVIDIA_VISIBLE_DEVICES"] = "void"
        # A pod is its job's only node, and does not have its host's address.
        variables |= dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "127.0.0.1")
        return variables | dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(self._asked.master_port))

    def _secret(self, name: str, job_uid: str, kind: str, data: Mapping[str, str]) -> Object:
        encoded = {key: _base64(value) for key, value in data.items()}
        return {"metadata": self._owned(name, job_uid), "type": kind, "immutable": True, "data": encoded}

    def _owned(self, name: str, job_uid: str) -> Object:
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self._asked.id, "uid": job_uid}
        return {"name": name, "labels": _labels(self._fleet_uid, self._asked.id), "ownerReferences": [owner]}


def tombstone(fleet_uid: str, execution_id: str, job_id: str) -> Object:
    """A Job that runs nothing, and takes the name from a start that is still on its way."""
    pod = {"containers": [{"name": marks.CONTAINER, "image": "none"}]}
    asked, stop = Execution(id=execution_id, job_id=job_id), Execution(ending=ENDING_UNKNOWN)
    return _job(fleet_uid, asked, stop, pod, completions=0, parallelism=0)


def _job(fleet_uid: str, asked: Execution, stop: Execution | None, pod: Object, **fields: object) -> Object:
    labels, annotations = _labels(fleet_uid, asked.id), {marks.ASKED: marks.written(asked)}
    closed = {"restartPolicy": "Never", "automountServiceAccountToken": False, "enableServiceLinks": False}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": asked.id,
            "labels": labels,
            "annotations": annotations | {marks.STOP: marks.written(stop) if stop else ""},
        },
        "spec": {
            "backoffLimit": 0,
            "podReplacementPolicy": "Failed",
            "podFailurePolicy": {"rules": _FAILURE_RULES},
            "ttlSecondsAfterFinished": UNACKNOWLEDGED_SECONDS,
            "template": {
                "metadata": {"labels": labels, "annotations": annotations},
                "spec": {**pod, **closed},
            },
            **fields,
        },
    }


def _labels(fleet_uid: str, execution_id: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "gpufleet", marks.FLEET: fleet_uid, marks.EXECUTION: execution_id}


def _logins(credentials: Iterable[RegistryCredential]) -> dict[str, Object]:
    """A kubelet has no use for an identity token."""
    return {
        _HUB.get(login.registry, login.registry): {"auth": _base64(f"{login.username}:{login.password}")}
        for login in credentials
        if login.password
    }


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
