"""Executions as Jobs, against a real API server, scheduler and controller manager."""

import asyncio
import base64
import contextlib
import json

import pytest

from gpufleet.common.v1.execution_pb2 import EXECUTION_STATE_RUNNING, EXECUTION_STATE_STARTING
from gpufleet_inventory.scheduling.clusters import why_not_on
from gpufleet_inventory.store import database
from gpufleet_kubernetes.jobs.namespace import Namespace
from gpufleet_offers.devices import devices
from gpufleet_rpc import errors
from tests.support import needs
from tests.support.kubernetes import DRA_DRIVER, GPU, RTX_PRO_6000, device, gpu_node, node, resource_slice
from tests.support.kubernetes_jobs import NAMESPACE, RBAC, Site, corpus_node, decoded, job_spec
from tests.support.stores import open_store
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kubernetes-jobs")
FOLLOWER = "gpufleet_kubernetes.jobs.follower"


@pytest.fixture
def cluster(job_cluster, monkeypatch):
    # Nothing follows the nodes here.
    monkeypatch.setattr(f"{FOLLOWER}.UNCOUNTED_SECONDS", 0)
    job_cluster.add_nodes(gpu_node("rtx", count=8))
    return job_cluster


@pytest.fixture
def kubelet(cluster):
    return cluster.kubelet


@pytest.fixture
def idle_site(cluster, db, tmp_path):
    with database.opened(db.location) as engine:
        yield Site(open_store(engine), cluster.kubeconfig(tmp_path / "kubeconfig"))


@pytest.fixture
async def site(idle_site):
    await idle_site.apply()
    async with idle_site.clusters.following():
        yield idle_site
    assert all(states == sorted(states) for states in idle_site.states.values())


async def run(site, cluster, name, spec=None):
    await site.start(name, spec)
    pod = await cluster.bound_pod(name)
    cluster.kubelet.run(pod)
    await site.running(name)
    return pod


async def test_a_users_job_runs_as_a_closed_pod_and_leaves_its_status_and_log(site, cluster, kubelet):
    config = {
        "Entrypoint": ["sh"],
        "Cmd": ["-c", "echo $(TOKEN) $$ $HOME"],
        "Env": ["TOKEN=s3cret $(X)", "NVIDIA_VISIBLE_DEVICES=all", "GPUFLEET_JOB_ID=mine"],
        "WorkingDir": "/app",
        "User": "1000:100",
        "HostConfig": {"ShmSize": 2**30},
    }
    spec = job_spec(config, cpus=1.5, memory_mib=2048, time_limit={"seconds": 3600}, grace={"seconds": 7})
    spec.container.credentials.add(registry="docker.io", username="ann", password="s3cret")
    start = {"user": "ann", "variables": {"GPUFLEET_JOB_ID": "job@1"}}
    await asyncio.gather(*(site.start("one", spec, **start) for _ in range(3)))
    pod = await cluster.bound_pod("one")
    [job], [container] = cluster.all("jobs"), pod["spec"]["containers"]
    assert "s3cret" not in json.dumps([job, pod])
    assert (container["command"], container["args"]) == (["sh"], ["-c", "echo $$(TOKEN) $$$$ $HOME"])
    amounts = {"cpu": "1500m", "memory": "2Gi", GPU: "1"}
    assert container["resources"] == {"requests": amounts, "limits": amounts}
    assert container["securityContext"] == {
        "runAsUser": 1000,
        "runAsGroup": 100,
        "allowPrivilegeEscalation": False,
    }
    expected = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "restartPolicy": "Never",
        "activeDeadlineSeconds": 3600,
        "terminationGracePeriodSeconds": 7,
        "nodeSelector": {f"{GPU}.product": RTX_PRO_6000},
        "imagePullSecrets": [{"name": "one-pull"}],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(2**30)}}],
    }
    assert {key: pod["spec"][key] for key in expected} == expected
    environment, logins = secrets = cluster.all("secrets")
    assert {secret["metadata"]["ownerReferences"][0]["uid"] for secret in secrets} == {job["metadata"]["uid"]}
    assert decoded(environment) == {
        "TOKEN": "s3cret $(X)",
        "GPUFLEET_JOB_ID": "job@1",
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "127.0.0.1"),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), "29500"),
    }
    auths = json.loads(decoded(logins)[".dockerconfigjson"])["auths"]
    assert base64.b64decode(auths["https://index.docker.io/v1/"]["auth"]) == b"ann:s3cret"

    kubelet.wait(pod, "ContainerCreating")
    starting = await site.says("one", "being pulled")
    assert (starting.state, starting.node, starting.user) == (EXECUTION_STATE_STARTING, "rtx", "ann")
    assert (starting.job_id, starting.cpus, starting.memory_mib, starting.image) == (
        "job@1",
        1.5,
        2048,
        "trainer:1",
    )
    kubelet.run(pod)
    running = await site.running("one")
    assert 0 < running.expire_time.seconds - running.start_time.seconds <= 3600
    kubelet.print(pod, b"done\n")
    kubelet.end(pod, 3)
    assert await site.outcome("one") == ("EXITED", 3, "")
    assert cluster.all("secrets") == []

    await site.clusters.acknowledge("lab", ["one", "unknown"])
    assert site.clusters.executions("lab") == {}
    assert cluster.all("jobs")[0]["spec"]["ttlSecondsAfterFinished"] == 7 * 24 * 3600
    assert await site.log("one", follow=True) == b"done\n"
    await site.start("one", spec, **start)
    assert await site.outcome("one") == ("EXITED", 3, "")
    assert (len(cluster.all("pods")), cluster.all("secrets")) == (1, [])


async def test_every_kind_of_real_node_gets_a_pod_that_is_bound_to_its_kind(site, cluster):
    files = [
        name.rpartition("/")[2].removesuffix(".json") for name in needs.corpus_names("kubernetes/nodes/*")
    ]
    cluster.add_nodes(*map(corpus_node, files))
    await site.apply(tolerations=["sku"])
    planned = {}
    for instance in (instance for instance in site.store.cache if instance.kubernetes.schedulable):
        for kind, free in {each.kind: each for each in devices(instance) if each.free}.items():
            assert why_not_on(instance, [free.accelerator.id]) == ""
            planned[name := f"job-{len(planned)}"] = kind
            await site.start(name, node=instance.name, accelerator_ids=[free.accelerator.id])
    assert len(planned) > 30
    for name, kind in planned.items():
        bound = site.node((await site.when(name, lambda seen: seen.node)).node)
        assert kind in {each.kind for each in devices(bound)}, bound.name


async def test_a_pod_keeps_to_its_fleet_and_avoids_faults_and_goes_where_it_is_told(site, cluster):
    own, taints = {"pool": "a"}, [{"key": key, "effect": "NoSchedule"} for key in (GPU, "sku")]
    faulty = gpu_node("faulty", 8, own)
    faulty["status"]["conditions"].append({"type": "XIDErrors", "status": "True"})
    shared = gpu_node("shared", 8, own | {f"{GPU}.replicas": "4"})
    cluster.add_nodes(gpu_node("a", 1, own, taints=taints), gpu_node("b", 1, own), faulty, shared)
    await site.apply(selector="pool in (a, c),!other", tolerations=["sku:NoSchedule"])
    await site.start("first", job_spec(instance="a"), node="a")
    assert (await site.when("first", lambda seen: seen.node)).node == "a"
    await site.start("pinned", job_spec(instance="a"), node="a")
    await site.says("pinned", f"Its pod waits for a node: 0/5 nodes are available: 1 Insufficient {GPU}")
    await site.start("loose", node="a")
    assert (await site.when("loose", lambda seen: seen.node)).node == "b"
    await site.start("last", node="a")
    await site.says("last", f"2 Insufficient {GPU}, 3 node(s) didn't match")
    await site.stop("last")
    assert await site.outcome("last") == ("STOPPED", None, "")
    assert await site.log("last", follow=True) == b""


async def test_a_card_under_dynamic_resource_allocation_is_claimed(site, cluster):
    selector = {"cel": {"expression": f"device.driver == '{DRA_DRIVER}'"}}
    device_class = {"metadata": {"name": DRA_DRIVER}, "spec": {"selectors": [selector]}}
    cluster.admin.post("/apis/resource.k8s.io/v1/deviceclasses", json=device_class).raise_for_status()
    cluster.add_nodes(node("dra"))
    cluster.create(resource_slice("dra", "dra", *(device(f"gpu-{number}") for number in range(3))))
    await site.apply()
    await site.start("claim", node="dra", accelerator_ids=[f"{DRA_DRIVER}/gpu-0", f"{DRA_DRIVER}/gpu-1"])
    assert (await site.when("claim", lambda seen: seen.node)).node == "dra"
    await site.apply()
    assert site.node("dra").kubernetes.resources[0].requested == 2


async def test_each_way_that_a_pod_ends_has_its_ending(site, cluster, kubelet):
    names = ("fine", "memory", "late", "evicted", "missing")
    pods = {name: await run(site, cluster, name, job_spec(time_limit={"seconds": 60})) for name in names}
    kubelet.end(pods["fine"], 0, "Completed")
    kubelet.end(pods["memory"], 137, "OOMKilled")
    kubelet.end(pods["late"], 143, pod_reason="DeadlineExceeded")
    kubelet.end(pods["evicted"], 137, pod_reason="Evicted", message="The node was low on memory.")
    kubelet.end(pods["missing"], 128, "StartError", said='exec: "s3cret": executable file not found in $PATH')
    await site.start("full")
    status = {"phase": "Failed", "reason": "OutOfcpu", "message": "Node didn't have enough"}
    cluster.change(
        "pods", f"{(await cluster.bound_pod('full'))['metadata']['name']}/status", {"status": status}
    )
    assert [await site.outcome(name) for name in (*names, "full")] == [
        ("EXITED", 0, ""),
        ("OUT_OF_MEMORY", 137, "It was killed, as it ran out of memory."),
        ("TIMED_OUT", 143, ""),
        ("HOST_FAILED", 137, "Kubernetes ended its pod: The node was low on memory."),
        ("EXITED", 127, "Its program could not be found."),
        ("BUSY", None, "Its node turned its pod down: Node didn't have enough."),
    ]
    await eventually(lambda: all("conditions" in job["status"] for job in cluster.all("jobs")))
    assert len(cluster.all("pods")) == 6


@pytest.mark.parametrize("kind", ["pods", "jobs"])
async def test_what_someone_deletes_has_failed_only_once_its_pod_has_ended(site, cluster, kubelet, kind):
    pod = await run(site, cluster, kind)
    cluster.remove(kind, pod["metadata"]["name"] if kind == "pods" else kind, propagationPolicy="Background")
    assert (await site.says(kind, "may run until")).state == EXECUTION_STATE_RUNNING
    kubelet.end(pod, 0, "Completed")
    kubelet.confirm_deletion(pod)
    ending, _, message = await site.outcome(kind)
    assert (ending, "was deleted" in message) == ("HOST_FAILED", True)
    await eventually(lambda: cluster.all("pods") == cluster.all("secrets") == [])
    with pytest.raises(errors.NotFoundError, match="no longer kept"):
        await site.log(kind)


async def test_a_pod_that_is_deleted_by_force_has_failed_and_is_not_replaced(site, cluster):
    pod = await run(site, cluster, "lost")
    cluster.remove("pods", pod["metadata"]["name"], gracePeriodSeconds=0)
    assert await site.outcome("lost") == ("HOST_FAILED", None, "Its pod was deleted.")
    await eventually(
        lambda: "Failed" in json.dumps(cluster.all("jobs")[0]["status"]) and not cluster.all("pods")
    )


async def test_a_cancel_waits_for_the_kubelet_and_keeps_the_log(site, cluster, kubelet):
    pod = await run(site, cluster, "long")
    kubelet.print(pod, b"a\nb\nc\n")
    assert [await site.log("long", tail=lines) for lines in (0, 2, 9)] == [b"", b"b\nc\n", b"a\nb\nc\n"]
    assert await site.log("long", offset=3) == b"\nc\n"
    followed = site.logs("long", follow=True, tail=1)
    first = await anext(followed)
    assert (first.log.data, first.offset) == (b"c\n", 6)
    await site.stop("long")
    await cluster.told_to_stop(pod)
    assert (await site.says("long", "being stopped")).state == EXECUTION_STATE_RUNNING
    kubelet.print(pod, b"bye\n")
    kubelet.end(pod, 143, pod_reason="DeadlineExceeded")
    assert [piece.log.data async for piece in followed] == [b"bye\n"]
    assert await site.outcome("long") == ("STOPPED", 143, "")
    assert await site.log("long") == b"a\nb\nc\nbye\n"


async def test_a_pod_that_outlasts_its_cancel_is_deleted_but_never_by_force(
    site, cluster, kubelet, monkeypatch
):
    monkeypatch.setattr(f"{FOLLOWER}.OVERDUE_SECONDS", -30)
    pod = await run(site, cluster, "stuck")
    await site.stop("stuck")
    await cluster.being_deleted(pod)
    await site.start("unclaimed")
    await cluster.bound_pod("unclaimed")
    await site.stop("unclaimed")
    assert await site.outcome("unclaimed") == ("STOPPED", None, "")
    assert site.clusters.executions("lab")["stuck"].state == EXECUTION_STATE_RUNNING
    kubelet.confirm_deletion(pod)
    assert await site.outcome("stuck") == ("STOPPED", None, "")
    await eventually(lambda: cluster.all("pods") == cluster.all("secrets") == [])


async def test_a_start_that_comes_after_its_stop_runs_nothing(site, cluster):
    await site.stop("late")
    assert await site.outcome("late") == ("UNKNOWN", None, "")
    await site.start("late")
    await eventually(lambda: "Complete" in json.dumps(cluster.all("jobs")[0]["status"]))
    assert cluster.all("pods") == cluster.all("secrets") == []


async def test_a_start_that_breaks_off_is_finished_or_stopped_or_given_up(site, cluster, monkeypatch):
    post = Namespace._post

    async def lose_the_answer(namespace, kind, item):
        made = await post(namespace, kind, item)
        if kind == "secrets":
            raise errors.UnavailableError("silent")
        return made

    with monkeypatch.context() as patch:
        patch.setattr(Namespace, "_post", lose_the_answer)
        for name in ("finished", "stopped", "abandoned"):
            with pytest.raises(errors.UnavailableError):
                await site.start(name)
    await site.start("finished")
    await site.when("finished", lambda seen: seen.node)
    assert list(site.clusters.executions("lab")) == ["finished"]
    await site.stop("stopped")
    assert await site.outcome("stopped") == ("STOPPED", None, "")
    monkeypatch.setattr(f"{FOLLOWER}.ABANDONED_SECONDS", 0)
    assert await site.outcome("abandoned") == ("BUSY", None, "Its start was broken off.")
    await eventually(lambda: "Failed" in json.dumps(cluster.all("jobs", "stopped")[0]["status"]))
    assert [len(cluster.all(kind)) for kind in ("pods", "secrets")] == [1, 1]


async def test_a_stop_that_overtakes_a_start_leaves_no_secret(site, cluster, monkeypatch):
    post = Namespace._post

    async def stop_first(namespace, kind, item):
        if kind == "secrets":
            await site.stop("raced")
            await site.outcome("raced")
        return await post(namespace, kind, item)

    monkeypatch.setattr(Namespace, "_post", stop_first)
    await site.start("raced")
    assert await site.outcome("raced") == ("STOPPED", None, "")
    assert cluster.all("pods") == cluster.all("secrets") == []


async def test_an_image_that_cannot_be_pulled_is_refused_once_its_pod_is_gone(
    site, cluster, kubelet, monkeypatch
):
    await site.start("slow")
    await site.start("typo")
    slow, typo = await cluster.bound_pod("slow"), await cluster.bound_pod("typo")
    kubelet.wait(slow, "ErrImagePull", "pull QPS exceeded")
    await site.says("slow", "pull QPS exceeded")
    kubelet.wait(typo, "ErrImagePull", "trainer:1: not found")
    await cluster.being_deleted(typo)
    assert (await site.says("typo", "being stopped")).state == EXECUTION_STATE_STARTING
    kubelet.confirm_deletion(typo)
    assert await site.outcome("typo") == (
        "REFUSED",
        None,
        "Its image cannot be pulled: trainer:1: not found.",
    )
    monkeypatch.setattr(f"{FOLLOWER}.PULL_SECONDS", 0)
    await cluster.being_deleted(slow)
    kubelet.confirm_deletion(slow)
    assert (await site.outcome("slow"))[0] == "REFUSED"


async def test_a_quota_is_waited_for_and_a_policy_refuses(site, cluster):
    await site.start("root", job_spec({"HostConfig": {"Privileged": True}}))
    ending, _, message = await site.outcome("root")
    assert (ending, 'violates PodSecurity "baseline' in message) == ("REFUSED", True)
    cluster.add("resourcequotas", {"metadata": {"name": "few"}, "spec": {"hard": {f"requests.{GPU}": "0"}}})
    await eventually(lambda: cluster.all("resourcequotas")[0]["status"].get("used"))
    await site.start("waits")
    assert (await site.says("waits", "exceeded quota: few")).state == EXECUTION_STATE_STARTING
    cluster.remove("resourcequotas")
    await site.when("waits", lambda seen: seen.node)


async def test_a_quota_on_jobs_makes_the_cluster_busy_and_holds_up_no_stop(site, cluster):
    cluster.add("resourcequotas", {"metadata": {"name": "none"}, "spec": {"hard": {"count/jobs.batch": "0"}}})
    await eventually(lambda: cluster.all("resourcequotas")[0]["status"].get("used"))
    await site.start("over")
    ending, _, message = await site.outcome("over")
    assert (ending, "exceeded quota: none" in message) == ("BUSY", True)
    await site.stop("unknown")
    assert await site.outcome("unknown") == ("UNKNOWN", None, "")


async def test_a_definite_refusal_leaves_nothing(site, cluster):
    with pytest.raises(errors.FailedPreconditionError, match="a user may not have `ipc: host`"):
        await site.start("user", job_spec({"HostConfig": {"IpcMode": "host"}}), user="ann")
    with pytest.raises(errors.FailedPreconditionError, match="Invalid value"):
        await site.start("x" * 70)

    async def is_refused():
        with contextlib.suppress(errors.UnavailableError):
            with pytest.raises(errors.FailedPreconditionError, match="may not be more than 1048576 bytes"):
                await site.start("large", variables={"LARGE": "x" * 2**20})
            return True

    await eventually(is_refused)
    assert cluster.all("jobs") == cluster.all("secrets") == []
    await site.stop("x" * 70)
    assert await site.outcome("x" * 70) == ("UNKNOWN", None, "")


async def test_what_ends_while_nobody_follows_is_reported_afterwards(idle_site, cluster, kubelet):
    site, names = idle_site, ("done", "collected", "cancelled", "told")
    await site.apply()
    async with site.clusters.following():
        pods = {name: await run(site, cluster, name) for name in names}
        kubelet.end(pods["told"], 0, "Completed")
        await site.outcome("told")
        await site.clusters.acknowledge("lab", names)
        await site.stop("cancelled")
    assert site.clusters.executions("lab") is None
    kubelet.end(pods["done"], 0, "Completed")
    kubelet.end(pods["collected"], 42)
    await eventually(lambda: cluster.all("jobs", "collected")[0]["status"].get("failed"))
    kubelet.confirm_deletion(pods["collected"])
    async with site.clusters.following():
        assert await site.outcome("done") == ("EXITED", 0, "")
        assert (await site.outcome("collected"))[:2] == ("EXITED", 42)
        await cluster.told_to_stop(pods["cancelled"])
        assert "told" not in site.clusters.executions("lab")


async def test_only_the_replica_with_the_queue_follows_and_any_starts(idle_site, cluster, monkeypatch):
    site = idle_site
    await site.apply()
    with monkeypatch.context() as patch:
        patch.setattr(site.store.replica, "covers", lambda _key: False)
        async with site.clusters.following():
            await site.start("moved")
            await cluster.bound_pod("moved")
            assert site.clusters.executions("lab") is None
            patch.undo()
            for listener in site.store.replica._on_new_shards:
                await listener()
            await site.when("moved", lambda seen: seen.node)


async def test_fleets_that_share_a_namespace_leave_each_other_alone(site, cluster):
    await run(site, cluster, "ours")
    assert (await site.apply("other")).uid != (await site.apply()).uid
    await eventually(lambda: site.clusters.executions("other") == {})
    await site.clusters.stop("other", "ours", "job@1")
    assert cluster.all("jobs")[0]["metadata"]["annotations"]["gpufleet/stop"] == ""
    assert (await site.running("ours")).message == ""


async def test_a_namespace_is_checked_and_can_be_taken_away(site):
    for namespace, error, words in [
        ("Not/One", errors.InvalidArgumentError, "not a valid namespace"),
        ("default", errors.FailedPreconditionError, "may not create jobs, get jobs.*jobs-rbac.yaml"),
    ]:
        with pytest.raises(error, match=words):
            await site.apply(namespace=namespace)
    await site.apply(namespace="")
    assert site.clusters.executions("lab") is None


async def test_a_namespace_that_is_missing_is_refused(idle_site, cluster, tmp_path):
    idle_site.kubeconfig = cluster.folder / "controllers.json"
    with pytest.raises(errors.FailedPreconditionError, match='namespaces "absent" not found'):
        await idle_site.apply(namespace="absent")


def test_the_manifest_grants_nothing_outside_its_namespace_and_reads_no_secret(cluster):
    def may(*what):
        return cluster.may("system:serviceaccount:gpufleet:gpufleet", *what)

    assert may("create", "secrets", NAMESPACE)
    assert not may("create", "secrets", "gpufleet")
    assert not any(may(verb, "secrets", NAMESPACE) for verb in ("get", "list", "watch"))
    assert not may("create", "pods", NAMESPACE)
    assert RBAC.name not in (RBAC.parent / "kustomization.yaml").read_text()


async def test_nothing_is_known_while_the_api_server_is_down(site, cluster, kubelet):
    pod = await run(site, cluster, "through")
    cluster.kill_server()
    try:
        await eventually(lambda: site.clusters.executions("lab") is None)
        for call in (site.start("other"), site.stop("through"), site.log("through")):
            with pytest.raises(errors.UnavailableError):
                await call
    finally:
        await asyncio.to_thread(cluster.start_server)
    await site.running("through")
    kubelet.end(pod, 0, "Completed")
    assert await site.outcome("through") == ("EXITED", 0, "")
