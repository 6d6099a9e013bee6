"""Makes, changes and reads one fleet's Jobs. Each step is safe to repeat, and at any replica."""

import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING

from gpufleet.common.v1.execution_pb2 import ENDING_STOPPED, Execution
from gpufleet.inventory.v1.instance_pb2 import Instance
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet.shim.v1.execution_service_pb2 import StartExecutionRequest
from gpufleet_kubernetes import fields
from gpufleet_kubernetes.fields import Object
from gpufleet_kubernetes.jobs import manifests, marks, objects, placement, states
from gpufleet_kubernetes.jobs.manifests import Manifests
from gpufleet_kubernetes.jobs.objects import Job, Pod
from gpufleet_rpc import errors

if TYPE_CHECKING:
    from gpufleet_kubernetes.api import Api

# What deploy/kubernetes/jobs-rbac.yaml grants, but for what only DRA needs.
_RIGHTS = {
    ("batch", "jobs"): ("create", "get", "list", "watch", "patch", "delete"),
    ("", "pods"): ("list", "watch", "patch", "delete"),
    ("", "pods/log"): ("get",),
    ("", "secrets"): ("create", "delete"),
    ("", "events"): ("list", "watch"),
}
# The request was not carried out. Only a quota's ResourceExhaustedError passes by itself.
REFUSALS = (
    errors.FailedPreconditionError,
    errors.NotFoundError,
    errors.PermissionDeniedError,
    errors.ResourceExhaustedError,
)
# A suspended Job never finishes, and so would never be cleaned up. This one fails, and makes no pod.
_HALTED = {"suspend": False, "parallelism": 0, "activeDeadlineSeconds": 1}


class Namespace:
    """The calls about one fleet's executions, over one connection."""

    def __init__(self, api: "Api", cluster: KubernetesCluster, fleet_uid: str) -> None:
        self.api = api
        self.name = cluster.namespace
        self._cluster = cluster
        self._fleet_uid = fleet_uid

    async def check_rights(self) -> None:
        """Raises unless the namespace exists, and the credential may run jobs in it."""
        needed = [(*resource, verb) for resource, verbs in _RIGHTS.items() for verb in verbs]
        if lacking := [
            f"{verb} {kind}" for group, kind, verb in needed if not await self._may(group, kind, verb)
        ]:
            raise errors.FailedPreconditionError(
                f"In the namespace {self.name}, the cluster's credential may not {', '.join(lacking)}. "
                "deploy/kubernetes/jobs-rbac.yaml grants that."
            )
        # The cluster's policies may refuse this Job and take real ones. Only NotFoundError tells anything.
        with contextlib.suppress(
            errors.FailedPreconditionError, errors.ResourceExhaustedError, errors.AlreadyExistsError
        ):
            trial = manifests.tombstone(self._fleet_uid, "gpufleet-trial", "")
            await self.api.call("POST", await self.path("jobs"), trial, dryRun="All")

    async def start(self, node: Instance, request: StartExecutionRequest, avoided: Collection[str]) -> None:
        """After one of `REFUSALS`, no pod of it has run or will."""
        job = await self._job_or_unavailable(request.id)
        if job and not job.is_preparing:
            await self._report_again(job)
            return
        try:
            await self._create(job, node, request, avoided)
        except errors.AlreadyExistsError:
            if not await self._job_or_unavailable(request.id):
                raise _name_taken(request.id) from None
            await self.start(node, request, avoided)
        except REFUSALS:
            # Another replica may have got further, or it may have been stopped meanwhile.
            job = await self._job_or_unavailable(request.id)
            if not job or job.is_preparing:
                await self._withdraw(job)
                raise
            if job.stop:
                await self.delete_secrets(request.id)

    async def stop(self, execution_id: str, job_id: str) -> None:
        """Only marks it. The follower does the rest."""
        if not (job := await self._job_or_unavailable(execution_id)):
            try:
                await self._post("jobs", manifests.tombstone(self._fleet_uid, execution_id, job_id))
                return
            except errors.AlreadyExistsError:
                if not (job := await self._job_or_unavailable(execution_id)):
                    raise _name_taken(execution_id) from None
        try:
            if not job.stop and not job.ended:
                await self.mark_stop(execution_id, Execution(ending=ENDING_STOPPED))
            await self._report_again(job)
        except REFUSALS as error:
            raise errors.UnavailableError(str(error)) from None

    async def job(self, execution_id: str) -> Job | None:
        """None too if it is not this fleet's."""
        with contextlib.suppress(errors.NotFoundError):
            job = objects.job_of(await self.api.call("GET", await self.path("jobs", execution_id)))
            return job if job and job.fleet_uid == self._fleet_uid else None
        return None

    async def pod(self, execution_id: str) -> Pod | None:
        selector = f"{marks.FLEET}={self._fleet_uid},{marks.EXECUTION}={execution_id}"
        found, _ = await self.api.list("pods", {"labelSelector": selector}, objects.pod_of, self.name)
        return max(found.values(), key=lambda pod: pod.may_run, default=None)

    async def mark_stop(self, execution_id: str, stop: Execution) -> None:
        await self._patch(
            "jobs", execution_id, {"metadata": {"annotations": {marks.STOP: marks.written(stop)}}}
        )

    async def halt(self, execution_id: str) -> None:
        """Has the Job's controller delete its pod, and make no other."""
        await self._patch("jobs", execution_id, {"spec": _HALTED})

    async def expire(self, pod: Pod) -> None:
        """Has its kubelet send SIGTERM, and after the grace period SIGKILL."""
        await self._patch("pods", pod.name, {"spec": {"activeDeadlineSeconds": states.STOPPING_DEADLINE}})

    async def delete_pod(self, pod: Pod, *, by_force: bool = False) -> None:
        """Force waits for no kubelet, so it is refused if one has reported on the pod since it was read."""
        forced = {"gracePeriodSeconds": 0, "preconditions": {"resourceVersion": pod.version}}
        await self._delete("pods", pod.name, forced if by_force else {})

    async def delete_secrets(self, execution_id: str) -> None:
        for name in marks.secret_names(execution_id):
            # One that may not be deleted goes with its Job.
            with contextlib.suppress(errors.FailedPreconditionError):
                await self._delete("secrets", name, {})

    async def mark_ended(self, execution: Execution, *, halt: bool) -> None:
        annotations = {marks.ENDED: marks.written(execution)}
        changes = {"metadata": {"annotations": annotations}, "spec": _HALTED if halt else {}}
        await self._patch("jobs", execution.id, changes)

    async def acknowledge(self, execution_id: str) -> None:
        changes = {
            "metadata": {"labels": {marks.ACKNOWLEDGED: "true"}},
            "spec": {"ttlSecondsAfterFinished": manifests.RETENTION_SECONDS},
        }
        await self._patch("jobs", execution_id, changes)

    async def path(self, kind: str, *names: str) -> str:
        return "/".join([await self.api.path(kind, self.name), *names])

    async def _create(
        self, job: Job | None, node: Instance, request: StartExecutionRequest, avoided: Collection[str]
    ) -> None:
        """The Job comes first and owns the rest, so that nothing is orphaned wherever this breaks off."""
        demand = placement.demand_for(node, request.accelerator_ids)
        made = Manifests(self._fleet_uid, request, demand)
        if job:
            uid = job.uid
        else:
            is_pinned = bool(request.spec.instance or request.spec.container.services[0].machines)
            constraints = placement.constraints(
                await self._node(node.kubernetes.name),
                demand,
                self._cluster,
                is_pinned=is_pinned,
                avoided=avoided,
            )
            uid = fields.text(
                fields.section(await self._post("jobs", made.job(constraints)), "metadata").get("uid")
            )
        owned = [("secrets", secret) for secret in made.secrets(uid)]
        if demand and demand.needs_claim:
            version = (await self.path("resourceclaimtemplates")).split("/")[2]
            owned.append(("resourceclaimtemplates", made.claim_template(uid, version)))
        for kind, item in owned:
            with contextlib.suppress(errors.AlreadyExistsError):
                await self._post(kind, item)
        release: list[Object] = [
            {"op": "test", "path": _annotation(marks.STOP), "value": ""},
            {"op": "add", "path": _annotation(marks.RELEASED), "value": "true"},
            {"op": "add", "path": "/spec/suspend", "value": False},
        ]
        await self.api.call("PATCH", await self.path("jobs", request.id), release)

    async def _node(self, name: str) -> Object:
        """An instance does not keep its node's labels."""
        found, _ = await self.api.list("nodes", {"fieldSelector": f"metadata.name={name}"}, lambda node: node)
        if name not in found:
            raise errors.FailedPreconditionError("Its node has left the cluster.")
        return found[name]

    async def _withdraw(self, job: Job | None) -> None:
        """Deletes a Job that was never released, unless it has changed since it was read."""
        if job:
            options = {"propagationPolicy": "Background", "preconditions": {"resourceVersion": job.version}}
            with contextlib.suppress(*REFUSALS):
                await self._delete("jobs", job.asked.id, options)

    async def _report_again(self, job: Job) -> None:
        """For an inventory that was restored from a backup."""
        if job.is_acknowledged:
            with contextlib.suppress(*REFUSALS):
                await self._patch("jobs", job.asked.id, {"metadata": {"labels": {marks.ACKNOWLEDGED: None}}})

    async def _job_or_unavailable(self, execution_id: str) -> Job | None:
        """While Jobs may not be read, nothing is certain of one."""
        try:
            return await self.job(execution_id)
        except errors.FailedPreconditionError as error:
            raise errors.UnavailableError(str(error)) from None

    async def _may(self, group: str, kind: str, verb: str) -> bool:
        resource, _, subresource = kind.partition("/")
        asked = {"namespace": self.name, "group": group, "resource": resource, "subresource": subresource}
        review = {"spec": {"resourceAttributes": asked | {"verb": verb}}}
        answer = await self.api.call("POST", await self.api.path("selfsubjectaccessreviews"), review)
        return fields.section(answer, "status").get("allowed") is True

    async def _post(self, kind: str, item: Object) -> Object:
        return await self.api.call("POST", await self.path(kind), item)

    async def _patch(self, kind: str, name: str, changes: Object) -> None:
        with contextlib.suppress(errors.NotFoundError):
            await self.api.call("PATCH", await self.path(kind, name), changes)

    async def _delete(self, kind: str, name: str, options: Object) -> None:
        with contextlib.suppress(errors.NotFoundError):
            await self.api.call("DELETE", await self.path(kind, name), options or None)


def _annotation(key: str) -> str:
    """As a JSON pointer."""
    return f"/metadata/annotations/{key.replace('/', '~1')}"


def _name_taken(execution_id: str) -> errors.FailedPreconditionError:
    return errors.FailedPreconditionError(f"Someone else's Job has the name {execution_id}.")
