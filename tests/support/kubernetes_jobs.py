"""A cluster that schedules jobs, in which the test plays the kubelet."""

import base64
import contextlib
import json
import ssl
import threading
from collections import defaultdict
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from gpufleet.common.v1.execution_pb2 import EXECUTION_STATE_ENDED, EXECUTION_STATE_RUNNING, Ending
from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.common.v1.user_pb2 import Requester, User
from gpufleet.inventory.v1.fleet_service_pb2 import ApplyFleetRequest, RemoveFleetRequest
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet.shim.v1.execution_service_pb2 import StartExecutionRequest, StreamExecutionLogRequest
from gpufleet_inventory.fleets.service import Fleets
from gpufleet_inventory.scheduling.clusters import Clusters
from tests.support import needs
from tests.support.kubernetes import Cluster
from tests.support.waiting import eventually

NAMESPACE = "gpufleet-jobs"
RBAC = needs.PROJECT / "deploy/kubernetes/jobs-rbac.yaml"
_GROUPS = {"jobs": "apis/batch/v1", "resourceclaimtemplates": "apis/resource.k8s.io/v1"}


def job_spec(config=None, image="trainer:1", **fields):
    spec = JobSpec(**fields)
    spec.container.services.add(name="job", image=image, replicas=[1]).engine_config.update(config or {})
    return spec


def start_request(name, spec=None, accelerator_ids=("nvidia.com/gpu#0",), user="", **fields):
    return StartExecutionRequest(
        id=name,
        job_id="job@1",
        owner=user or "admin",
        requester=Requester(user=User(name=user) if user else None),
        spec=spec or job_spec(),
        accelerator_ids=accelerator_ids,
        **fields,
    )


def corpus_node(file, name=None):
    node = json.loads(needs.corpus_file(f"kubernetes/nodes/{file}.json").read_text())
    node["metadata"] = {"name": name or file, "labels": node["metadata"]["labels"]}
    return node


def decoded(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class _Log:
    def __init__(self):
        self.data, self.is_closed = b"", False


class _LogHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, changed = urlsplit(self.path), self.server.changed
        log, sent = self.server.logs[url.path.split("/")[3]], 0
        follows = dict(parse_qsl(url.query)).get("follow") == "true"
        self.send_response(200)
        self.end_headers()
        with changed, contextlib.suppress(OSError):
            while True:
                self.wfile.write(log.data[sent:])
                sent = len(log.data)
                if log.is_closed or not follows or self.server.is_closed:
                    return
                changed.wait()

    def log_message(self, *_):
        pass


class Kubelet(ThreadingHTTPServer):
    """Reports on pods as a kubelet does, when it is told to, and serves their logs on loopback."""

    def __init__(self, cluster):
        super().__init__(("127.0.0.1", 0), _LogHandler)
        self._cluster, self.logs, self.changed = cluster, defaultdict(_Log), threading.Condition()
        self.is_closed = False
        identity = cluster.folder / "kubelet.pem"
        identity.write_bytes(cluster.client_key + cluster.client_certificate)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(identity)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
        self.shutdown()
        self.server_close()

    def print(self, pod, data, last=False):
        with self.changed:
            log = self.logs[pod["metadata"]["name"]]
            log.data, log.is_closed = log.data + data, last
            self.changed.notify_all()

    def wait(self, pod, reason, message=""):
        self._report(pod, "Pending", {"waiting": {"reason": reason, "message": message}})

    def run(self, pod):
        self._report(pod, "Running", {"running": {"startedAt": _now()}})

    def end(self, pod, code, reason="Error", said="", **status):
        state = {
            "exitCode": code,
            "reason": reason,
            "message": said,
            "startedAt": _now(),
            "finishedAt": _now(),
        }
        phase = "Failed" if code or status.get("pod_reason") else "Succeeded"
        self.print(pod, b"", last=True)
        self._report(pod, phase, {"terminated": state}, **status)

    def confirm_deletion(self, pod):
        self._cluster.remove("pods", pod["metadata"]["name"], gracePeriodSeconds=0)

    def _report(self, pod, phase, state, pod_reason=None, **status):
        container = {"name": "job", "state": state, "image": "", "imageID": "", "ready": False}
        status |= {"phase": phase, "reason": pod_reason, "containerStatuses": [container]}
        status["startTime"] = pod["status"].setdefault("startTime", _now())
        self._cluster.change("pods", f"{pod['metadata']['name']}/status", {"status": status})


class JobCluster(Cluster):
    """With its scheduler and controllers, and with the shipped manifest for jobs applied."""

    kubelet = None

    def start(self):
        super().start()
        self.start_controllers()
        self.kubectl("apply", "--validate=strict", "-f", RBAC)
        self.kubelet = Kubelet(self)

    def close(self):
        super().close()
        if self.kubelet:
            self.kubelet.close()

    def add_nodes(self, *nodes):
        """The API server finds each one's kubelet on loopback."""
        for node in nodes:
            node["status"]["addresses"] = [{"type": "InternalIP", "address": "127.0.0.1"}]
            node["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": self.kubelet.server_address[1]}}
        self.create(*nodes)

    def clear(self):
        for kind in ("jobs", "pods", "secrets", "resourcequotas", "resourceclaimtemplates"):
            self.remove(kind, gracePeriodSeconds=0, propagationPolicy="Background")
        for kind in ("ResourceSlice", "Node"):
            self.delete(kind)

    def path(self, kind, name=""):
        return f"/{_GROUPS.get(kind, 'api/v1')}/namespaces/{NAMESPACE}/{kind}/{name}".rstrip("/")

    def all(self, kind, execution=None):
        query = {"labelSelector": f"gpufleet/execution={execution}"} if execution else {}
        return self.admin.get(self.path(kind), params=query).raise_for_status().json()["items"]

    def add(self, kind, item):
        self.admin.post(self.path(kind), json=item).raise_for_status()

    def change(self, kind, name, changes):
        headers = {"content-type": "application/merge-patch+json"}
        reply = self.admin.patch(self.path(kind, name), content=json.dumps(changes), headers=headers)
        assert reply.is_success, reply.text

    def remove(self, kind, name="", **options):
        reply = self.admin.delete(self.path(kind, name), params=options)
        assert reply.is_success or reply.status_code == 404, reply.text

    def may(self, user, verb, resource, namespace):
        asked = {"verb": verb, "resource": resource, "namespace": namespace}
        review = {"spec": {"user": user, "resourceAttributes": asked}}
        reply = self.admin.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", json=review)
        return reply.raise_for_status().json()["status"]["allowed"]

    async def pod_when(self, execution, condition):
        return await eventually(lambda: next(filter(condition, self.all("pods", execution)), None))

    async def bound_pod(self, execution=None):
        """One that no kubelet has taken on yet."""

        def is_new(pod):
            is_untouched = "startTime" not in pod["status"] and "deletionTimestamp" not in pod["metadata"]
            return pod["spec"].get("nodeName") and is_untouched

        return await self.pod_when(execution, is_new)

    async def told_to_stop(self, pod):
        execution = pod["metadata"]["labels"]["gpufleet/execution"]
        await self.pod_when(execution, lambda seen: seen["spec"].get("activeDeadlineSeconds") == 1)

    async def being_deleted(self, pod):
        execution = pod["metadata"]["labels"]["gpufleet/execution"]
        await self.pod_when(execution, lambda seen: "deletionTimestamp" in seen["metadata"])


class Site:
    """The fleet `lab` as the queue drives it, with no queue."""

    def __init__(self, store, kubeconfig):
        self.store, self.kubeconfig, self.fleets = store, kubeconfig, Fleets(store)
        self.clusters, self.states = Clusters(store, self._note_states), defaultdict(list)

    def _note_states(self):
        for name, execution in (self.clusters.executions("lab") or {}).items():
            self.states[name].append(execution.state)

    async def apply(self, name="lab", **settings):
        cluster = KubernetesCluster(kubeconfig=str(self.kubeconfig), **{"namespace": NAMESPACE} | settings)
        request = ApplyFleetRequest(name=name, kubernetes=cluster)
        return (await self.fleets.ApplyFleet(request, SimpleNamespace(token_name="admin"))).fleet

    async def remove(self):
        await self.fleets.RemoveFleet(RemoveFleetRequest(name="lab"), SimpleNamespace(token_name="admin"))

    def node(self, name):
        return next(node for node in self.store.cache if node.name == name)

    async def start(self, name, spec=None, node="rtx", **fields):
        await self.clusters.start("lab", self.node(node), start_request(name, spec, **fields))

    async def stop(self, name):
        await self.clusters.stop("lab", name, "job@1")

    async def when(self, name, condition):
        def check():
            execution = (self.clusters.executions("lab") or {}).get(name)
            return execution if execution and condition(execution) else None

        return await eventually(check)

    async def says(self, name, words):
        return await self.when(name, lambda seen: words in seen.message)

    async def running(self, name):
        return await self.when(name, lambda seen: seen.state == EXECUTION_STATE_RUNNING)

    async def outcome(self, name):
        """Its ending, exit code and message."""
        ended = await self.when(name, lambda seen: seen.state == EXECUTION_STATE_ENDED)
        code = ended.exit_code if ended.HasField("exit_code") else None
        return Ending.Name(ended.ending).removeprefix("ENDING_"), code, ended.message

    def logs(self, name, **fields):
        return self.clusters.logs("lab", StreamExecutionLogRequest(id=name, **fields))

    async def log(self, name, **fields):
        return b"".join([piece.log.data async for piece in self.logs(name, **fields)])
