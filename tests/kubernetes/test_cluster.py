"""Against a real API server."""

import asyncio
import base64
import contextlib
import json

import pytest

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE
from gpufleet_kubernetes import node_files
from tests.support import needs
from tests.support.fleets import Fleets
from tests.support.kubernetes import (
    GPU,
    Cluster,
    container,
    device,
    gpu_node,
    node,
    pod,
    resource_claim,
    resource_slice,
)
from tests.support.kubernetes_nodes import codes
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kubernetes")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as started:
        started.start()
        yield started


@pytest.fixture
def cluster(server):
    for kind in ("Pod", "ResourceClaim", "ResourceSlice", "Node"):
        server.delete(kind)
    return server


@pytest.fixture
def kubeconfig(cluster, tmp_path):
    return cluster.kubeconfig(tmp_path / "kubeconfig")


def is_online(instance):
    return instance.status == INSTANCE_STATUS_ONLINE


def is_unreachable(instance):
    return instance.status == INSTANCE_STATUS_UNREACHABLE


def holders(instance):
    return [[holder.name for holder in each.holders] for each in instance.usage.accelerators]


async def names_become(inventory, expected):
    async def check():
        return await inventory.names() == expected

    await eventually(check)


def test_the_manifest_allows_nothing_but_to_list_and_watch_four_kinds(cluster):
    def rules(account):
        listing = cluster.kubectl("auth", "can-i", "--list", f"--as=system:serviceaccount:gpufleet:{account}")
        return {" ".join(line.split()) for line in listing.splitlines()}

    kinds = ("nodes", "pods", "resourceslices.resource.k8s.io", "resourceclaims.resource.k8s.io")
    assert rules("gpufleet") - rules("anyone") == {f"{kind} [] [] [list watch]" for kind in kinds}


def test_a_fleet_file_leads_to_offers(cluster, kubeconfig, shell):
    labels = {f"{GPU}.memory": "97887", "nvidia.com/cuda.driver-version.full": "580.126.20"}
    cluster.create(gpu_node("bare"), gpu_node("full", labels=labels), gpu_node("shut", unschedulable=True))
    inventory = shell.inventory()
    file = shell.folder / "fleet.yml"
    file.write_text(f"type: fleet\nname: lab\nkubernetes:\n  kubeconfig: {kubeconfig}\n")
    shell.run("apply", "-f", file, "-y")
    offers = shell.run("offer", "--gpu", "1..").stdout
    assert offers.count("RTXPRO6000:96GB:1") == 2
    assert "shut" not in offers
    table = shell.run("fleet", "-v").stdout
    assert "580.126.20" in table
    assert "cordoned" in table
    assert json.loads(kubeconfig.read_text())["users"][0]["user"]["token"] not in inventory.stderr


async def test_nodes_are_listed_in_pages_and_then_followed(
    cluster, kubeconfig, inventory, fleets, monkeypatch
):
    monkeypatch.setattr("gpufleet_kubernetes.api.PAGE_SIZE", 2)
    cluster.create(*(gpu_node(name, labels={"pool": "gpu"}) for name in "abcde"), node("other"))
    await fleets.apply(kubeconfig, selector="pool in (gpu)")
    assert await inventory.names(fleet="cluster") == list("abcde")
    cluster.delete("Node", "a")
    cluster.patch("Node", "b", metadata={"labels": {"pool": None}})
    cluster.patch("Node", "other", metadata={"labels": {"pool": "gpu"}})
    cluster.patch("Node", "c", spec={"unschedulable": True})
    cordoned = await inventory.when("c", lambda seen: not seen.kubernetes.schedulable)
    assert (cordoned.kubernetes.unschedulable_reason, cordoned.address) == ("cordoned", "")
    assert await inventory.names() == ["c", "d", "e", "other"]


async def test_pods_hold_gpus_until_they_finish(cluster, kubeconfig, inventory, fleets):
    cluster.create(gpu_node("a", 3), pod("first", "a", container(2)), pod("unbound", "", container(1)))
    await fleets.apply(kubeconfig)
    assert holders(await inventory.get("a")) == [["default/first"], ["default/first"], []]
    cluster.create(pod("second", "a", container(1)))
    await inventory.when("a", lambda seen: seen.kubernetes.resources[0].requested == 3)
    cluster.patch("Pod", "first", status={"phase": "Succeeded"})
    await inventory.when("a", lambda seen: holders(seen) == [["default/second"], [], []])
    cluster.delete("Pod", "second")
    await inventory.when("a", lambda seen: holders(seen) == [[], [], []])


async def test_heartbeats_and_applying_again_write_nothing(cluster, kubeconfig, inventory, fleets):
    cluster.create(gpu_node("a"), node("b"))
    await fleets.apply(kubeconfig)
    before, last = await inventory.get("a"), await inventory.get("b")
    await fleets.apply(kubeconfig)
    beat = {"type": "Ready", "status": "True", "lastHeartbeatTime": "2030-01-01T00:00:00Z"}
    cluster.patch("Node", "a", status={"conditions": [beat]})
    cluster.patch("Node", "a", metadata={"labels": {"nvidia.com/gfd.timestamp": "1"}})
    cluster.patch("Node", "b", spec={"unschedulable": True})
    after = await inventory.when("b", lambda seen: seen.kubernetes.cordoned)
    assert (await inventory.get("a"), after.revision) == (before, last.revision + 1)


async def test_ids_outlast_the_inventory_and_what_it_missed_is_caught_up(
    cluster, kubeconfig, inventory, fleets, services
):
    cluster.create(gpu_node("a"), node("b"))
    await fleets.apply(kubeconfig)
    before = await inventory.get("a")
    await inventory.stop()
    cluster.delete("Node", "b")
    cluster.create(node("c"))
    again = await services.inventory()
    await names_become(again, ["a", "c"])
    assert await again.get("a") == before


async def test_a_taken_name_is_qualified_and_removal_spares_other_instances(
    cluster, kubeconfig, inventory, fleets, services
):
    await inventory.add((await services.peer("get")).address, "a", fleet="cluster")
    cluster.create(gpu_node("a"))
    await fleets.apply(kubeconfig)
    assert (await inventory.get("a.cluster")).kubernetes.name == "a"
    await fleets.apply(None)
    assert await inventory.names() == ["a"]
    await fleets.apply(kubeconfig)
    await fleets.remove()
    assert (await inventory.names(), await fleets.list()) == (["a"], [])
    async with refused("NOT_FOUND"):
        await fleets.remove()


async def test_a_cluster_that_cannot_be_listed_changes_nothing(
    cluster, kubeconfig, inventory, fleets, tmp_path
):
    cluster.create(node("a"))
    applied = await fleets.apply(kubeconfig, request_id="first")
    async with refused("INVALID_ARGUMENT", "refuses the selector"):
        await fleets.apply(kubeconfig, selector="a in in")
    cluster.kubeconfig(tmp_path / "wrong", token="wrong")
    async with refused("FAILED_PRECONDITION", "refuses the credential"):
        await fleets.apply(tmp_path / "wrong")
    (tmp_path / "wrong").write_text(kubeconfig.read_text().replace("certificate-authority", "unused"))
    async with refused("FAILED_PRECONDITION", "does not trust"):
        await fleets.apply(tmp_path / "wrong")
    assert (await fleets.list(), await inventory.names()) == ([applied], ["a"])
    kubeconfig.unlink()
    assert await fleets.apply(kubeconfig, request_id="first") == applied


@pytest.mark.parametrize("source", ["kubeconfig", "plugin"])
async def test_a_client_certificate_is_a_credential(cluster, inventory, fleets, tmp_path, source):
    certificate, key = cluster.client_certificate, cluster.client_key
    if source == "plugin":
        status = {"clientCertificateData": certificate.decode(), "clientKeyData": key.decode()}
        (tmp_path / "reply").write_text(json.dumps({"status": status}))
        user = {"exec": {"apiVersion": "v1", "command": "cat", "args": [str(tmp_path / "reply")]}}
    else:
        parts = {"client-certificate-data": certificate, "client-key-data": key}
        user = {name: base64.b64encode(part).decode() for name, part in parts.items()}
    cluster.create(node("a"))
    await fleets.apply(cluster.kubeconfig(tmp_path / "kubeconfig", **user))
    assert await inventory.names() == ["a"]


def rules(*resources):
    return [{"apiGroups": ["", "resource.k8s.io"], "resources": resources, "verbs": ["list", "watch"]}]


async def narrow_account(cluster, path, name, *resources):
    """The kubeconfig of an account that has a ClusterRole of the same name."""
    metadata = {"name": name}
    cluster.create(
        {"kind": "ServiceAccount", "metadata": metadata},
        {"kind": "ClusterRole", "metadata": metadata, "rules": rules(*resources)},
        {
            "kind": "ClusterRoleBinding",
            "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "gpufleet"}],
        },
    )
    narrow = {"authorization": f"Bearer {(token := cluster.token(name))}"}
    await eventually(lambda: cluster.admin.get("/api/v1/nodes", headers=narrow).is_success)
    return cluster.kubeconfig(path, token=token)


async def test_without_the_right_to_read_pods_use_is_unknown(cluster, inventory, fleets, tmp_path):
    cluster.create(gpu_node("a"), pod("job", "a", container(1)))
    await fleets.apply(await narrow_account(cluster, tmp_path / "kubeconfig", "narrow", "nodes"))
    blind = await inventory.get("a")
    assert (blind.HasField("usage"), blind.kubernetes.resources[0].HasField("requested")) == (False, False)
    assert "pods_unreadable" in [problem.code for problem in blind.info.problems]
    cluster.patch("ClusterRole", "narrow", rules=rules("nodes", "pods"))
    await inventory.when("a", lambda seen: holders(seen) == [["default/job"], []])


@pytest.mark.parametrize("name", needs.corpus_names("../cases/nodes/*.json"))
async def test_a_case_reads_from_the_server_as_from_its_file(
    cluster, kubeconfig, inventory, fleets, tmp_path, name
):
    path = tmp_path / "case.json"
    path.write_text(needs.corpus_file(name).read_text().replace("team-a", "default"))
    for item in json.loads(path.read_text())["items"]:
        if item["kind"] == "Pod":
            item["spec"]["containers"][0]["image"] = "none"
        cluster.create(item)
    await fleets.apply(kubeconfig)
    for expected in node_files.read(path):
        seen = await inventory.get(expected.name)
        for resource in (*seen.kubernetes.resources, *expected.kubernetes.resources):
            resource.requested += 0  # A file without pods leaves it unknown.
        assert (seen.info, seen.health, seen.kubernetes) == (
            expected.info,
            expected.health,
            expected.kubernetes,
        )


async def test_slices_and_claims_are_followed(cluster, kubeconfig, inventory, fleets):
    cluster.create(node("a"))
    await fleets.apply(kubeconfig)
    cluster.create(resource_slice("first", "a", device("gpu-0"), device("gpu-1")))
    await inventory.when("a", lambda seen: holders(seen) == [[], []])
    cluster.create(resource_claim("job", "a", "gpu-1"))
    busy = await inventory.when("a", lambda seen: holders(seen) == [["default/job"], []])
    assert busy.usage.accelerators[0].accelerator_id == "gpu.nvidia.com/gpu-1"
    cluster.delete("ResourceClaim", "job")
    await inventory.when("a", lambda seen: holders(seen) == [[], []])
    cluster.create(resource_slice("second", "a", device("gpu-0"), generation=2))
    await inventory.when("a", lambda seen: holders(seen) == [[]])


async def test_an_account_without_dra_works_as_before_until_it_is_given_the_rights(
    cluster, inventory, fleets, tmp_path, monkeypatch
):
    monkeypatch.setattr("gpufleet_kubernetes.mirror._DRA_RETRY_FACTOR", 1)
    devices = resource_slice("a", "a", device("gpu-0"), device("gpu-1"))
    cluster.create(gpu_node("a"), devices, resource_claim("job", "a", "gpu-0"))
    await fleets.apply(await narrow_account(cluster, tmp_path / "kubeconfig", "older", "nodes", "pods"))
    before = await inventory.get("a")
    assert (codes(before), holders(before)) == (["gpu_labels_missing"], [[], []])
    cluster.patch("ClusterRole", "older", rules=rules("nodes", "pods", "resourceslices"))
    blind = await inventory.when("a", lambda seen: "claims_unreadable" in codes(seen))
    assert not blind.kubernetes.resources[0].HasField("requested")
    cluster.patch("ClusterRole", "older", rules=rules("nodes", "pods", "resourceslices", "resourceclaims"))
    await inventory.when("a", lambda seen: holders(seen) == [["default/job"], []])


async def test_a_fault_condition_comes_and_goes(cluster, kubeconfig, inventory, fleets):
    cluster.create(gpu_node("a"))
    await fleets.apply(kubeconfig)
    for status, usable in (("True", False), ("False", True)):
        cluster.patch("Node", "a", status={"conditions": [{"type": "XIDErrors", "status": status}]})
        seen = await inventory.when(
            "a", lambda seen, usable=usable: seen.info.accelerators[0].allocatable == usable
        )
        assert ("gpu_fault_condition" in codes(seen)) != usable


def test_a_request_or_a_fleet_file_tolerates_a_taint(cluster, kubeconfig, shell):
    cluster.create(gpu_node("a", taints=[{"key": "sku", "value": "gpu", "effect": "NoSchedule"}]))
    shell.inventory()
    file = shell.folder / "fleet.yml"
    file.write_text(f"name: lab\nkubernetes:\n  kubeconfig: {kubeconfig}\n")
    shell.run("apply", "-f", file, "-y")
    assert "`--tolerate sku=gpu:NoSchedule`" in shell.run("offer", "--tolerate", "sku=cpu").stdout
    [offer] = shell.json("offer", "--tolerate", "sku=gpu")["offers"]
    assert offer["notes"] == ["tainted with sku=gpu:NoSchedule"]
    file.write_text(file.read_text() + "  tolerations: [sku=gpu:NoSchedule]\n")
    assert "tolerate sku=gpu:NoSchedule" in shell.run("apply", "-f", file, "-y").stdout
    assert shell.json("offer")["offers"][0]["available"] == 2


async def test_replicas_follow_a_cluster_once_whichever_it_was_applied_to(
    cluster, kubeconfig, services, postgres, monkeypatch
):
    monkeypatch.setattr("gpufleet_inventory.store.replica.HEARTBEAT_SECONDS", 0.1)
    services.database_url = postgres.new_database()
    replicas, names = [await services.inventory() for _ in range(2)], []
    for number, asked in enumerate(replicas):
        names.append(f"n{number}")
        cluster.create(gpu_node(names[-1]))
        await Fleets(asked).apply(kubeconfig)
        for each in replicas:
            await names_become(each, names)
    for name in ("x", "y"):
        await replicas.pop(0).stop()
        replicas.append(await services.inventory())
        cluster.create(node(name))
        names.append(name)
        for each in replicas:
            await names_become(each, names)
    await Fleets(replicas[0]).remove()
    await names_become(replicas[1], [])
    assert await Fleets(replicas[1]).list() == []


async def test_nodes_keep_their_facts_while_the_server_restarts(cluster, kubeconfig, inventory, fleets):
    cluster.create(gpu_node("a"), node("b"))
    await fleets.apply(kubeconfig)
    before = await inventory.get("a")
    cluster.kill_server()
    try:
        gone = await inventory.when("a", is_unreachable)
        assert (gone.info, cluster.address in gone.status_message) == (before.info, True)
        assert cluster.address in (await fleets.list())[0].status_message
    finally:
        await asyncio.to_thread(cluster.start_server)
    cluster.delete("Node", "b")
    await names_become(inventory, ["a"])
    back = await inventory.when("a", is_online)
    assert (back.id, back.HasField("status_message")) == (before.id, False)


@pytest.mark.parametrize("version", ["v1beta2", "v1beta1", None])
async def test_a_server_with_an_older_dra_or_none(cluster, kubeconfig, inventory, fleets, version):
    cluster.create(node("a"), resource_slice("a", "a", device("gpu-0")), resource_claim("job", "a", "gpu-0"))
    served = "resource.k8s.io/v1=false" + (f",resource.k8s.io/{version}=true" if version else "")
    cluster.kill_server()
    try:
        await asyncio.to_thread(cluster.start_server, f"--runtime-config={served}")
        await fleets.apply(kubeconfig)
        seen = await inventory.get("a")
        assert [each.nominal_memory_gb for each in seen.info.accelerators] == ([80] if version else [])
        assert holders(seen) == ([["default/job"]] if version else [])
        assert codes(seen) == (["gpu_labels_missing"] if version else [])
    finally:
        cluster.kill_server()
        await asyncio.to_thread(cluster.start_server)
