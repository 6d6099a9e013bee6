"""deploy/kubernetes, as the real API server takes it."""

import base64
import contextlib
import re
import ssl

import httpx
import pytest

from gpufleet.client import Client
from gpufleet.errors import FailedPreconditionError
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE
from gpufleet.inventory.v1.kubernetes_pb2 import KubernetesCluster
from gpufleet_sim.nvidia import add_nvidia
from tests.support.deployments import NODE_IP, Container, finished, make_secrets
from tests.support.kubernetes import Cluster, gpu_node
from tests.support.needs import PROJECT
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("manifests")
NODE = "gpu-7"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.start()
        cluster.kubectl(
            "apply", "--validate=strict", "--warnings-as-errors", "-k", PROJECT / "deploy/kubernetes"
        )
        secrets = (f"--from-literal={name}={value}" for name, value in make_secrets().items())
        cluster.kubectl("create", "secret", "generic", "gpufleet", "--namespace=gpufleet", *secrets)
        yield cluster


def read(cluster, kind, name=""):
    group = (
        "api/v1" if kind in ("secret", "configmap", "service", "persistentvolumeclaim") else "apis/apps/v1"
    )
    return (
        cluster.admin.get(f"/{group}/namespaces/gpufleet/{kind}s/{name}".rstrip("/"))
        .raise_for_status()
        .json()
    )


def templates(cluster):
    kinds = ("deployment", "statefulset", "daemonset")
    found = (each for kind in kinds for each in read(cluster, kind)["items"])
    return {each["metadata"]["name"]: each["spec"]["template"] for each in found}


def test_every_pod_is_admitted_and_only_the_shim_needs_privileges(cluster):
    def admitted(namespace):
        answers = {}
        for name, template in templates(cluster).items():
            if name == "postgres":
                template["spec"]["volumes"] = [{"name": "data", "emptyDir": {}}]
            pod = {"metadata": {"name": name}, "spec": template["spec"]}
            path = f"/api/v1/namespaces/{namespace}/pods"
            answers[name] = cluster.admin.post(path, params={"dryRun": "All"}, json=pod).status_code
        return answers

    strict = {"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": strict})
    assert admitted("gpufleet") == {"inventory": 201, "gateway": 201, "postgres": 201, "shim": 201}
    assert admitted("strict") == {"inventory": 201, "gateway": 201, "postgres": 201, "shim": 403}


def test_only_the_inventorys_account_may_change_the_authority(cluster):
    def status(account, name):
        headers = {
            "authorization": f"Bearer {cluster.token(account)}",
            "content-type": "application/merge-patch+json",
        }
        path = f"/api/v1/namespaces/gpufleet/configmaps/{name}?dryRun=All"
        return cluster.admin.patch(path, content="{}", headers=headers).status_code

    until(lambda: status("inventory", "authority") == 200)
    assert (status("inventory", "other"), status("gpufleet", "authority")) == (403, 403)


class Kubelet:
    """Makes containers of the pods' templates."""

    def __init__(self, cluster, site, host):
        self._cluster, self._site, self._host = cluster, site, host
        self.templates = templates(cluster)

    def pod(self, name):
        """Each container beside its spec, init containers first."""
        spec = self.templates[name]["spec"]
        folders = {each["name"]: self._folder(name, each) for each in spec.get("volumes", ())}
        made = []
        for each in (*spec.get("initContainers", ()), *spec["containers"]):
            variables = self.variables(each)
            arguments = [
                re.sub(r"\$\((\w+)\)", lambda m, known=variables: known[m[1]], a) for a in each["args"]
            ]
            mounts = {mount["mountPath"]: folders[mount["name"]] for mount in each["volumeMounts"]}
            made.append((Container(arguments, variables, mounts), each))
            made[-1][0].ports = made[0][0].ports
        return made

    def variables(self, container):
        return {
            each["name"]: each.get("value") or self._value(each["valueFrom"])
            for each in container.get("env", ())
        }

    def service(self, name):
        """Its name as pods write it, and the port of the container that it selects."""
        spec = read(self._cluster, "service", name)["spec"]
        [selected] = (
            each
            for each in self.templates.values()
            if spec["selector"].items() <= each["metadata"]["labels"].items()
        )
        ports = {each["name"]: each["containerPort"] for each in selected["spec"]["containers"][0]["ports"]}
        assert selected is self.templates[name]
        [port] = spec["ports"]
        return f"{name}.gpufleet.svc:{port['port']}", str(ports[port["targetPort"]])

    def _value(self, source):
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(
                read(self._cluster, "secret", secret["name"])["data"][secret["key"]]
            ).decode()
        return {"status.hostIP": NODE_IP, "spec.nodeName": NODE}[source["fieldRef"]["fieldPath"]]

    def _folder(self, pod, volume):
        if claim := volume.get("persistentVolumeClaim"):
            assert read(self._cluster, "persistentvolumeclaim", claim["claimName"])
            return self._site.volume(claim["claimName"])
        if volume.get("hostPath", {}).get("path") == "/":
            return self._host
        folder = self._site.volume(f"{pod}-{volume['name']}")
        if source := volume.get("configMap"):
            data = read(self._cluster, "configmap", source["name"]).get("data", {})
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).write_text(data[item["key"]])
        return folder


def probe(spec):
    [command] = {tuple(spec[key]["exec"]["command"]) for key in spec if key.endswith("Probe")}
    return command


def test_the_pods_as_processes(cluster, site, tree):
    tree.add_host(NODE)
    add_nvidia(tree, count=2)
    cluster.create(gpu_node(NODE))
    kubelet = Kubelet(cluster, site, tree.root)
    [postgres] = kubelet.templates["postgres"]["spec"]["containers"]
    site.serve_database(kubelet.service("postgres")[0], kubelet.variables(postgres), probe(postgres))

    account = kubelet.templates["inventory"]["spec"]["serviceAccountName"]
    kubeconfig = str(cluster.kubeconfig(site.folder / "account.json", token=cluster.token(account)))
    set_namespace = ("config", "set-context", "--current", "--namespace=gpufleet")
    cluster.kubectl(*set_namespace, f"--kubeconfig={kubeconfig}")
    replicas = [
        kubelet.pod("inventory")[0]
        for _ in range(read(cluster, "deployment", "inventory")["spec"]["replicas"])
    ]
    running = [site.start(container) for container, _ in replicas]
    for (container, spec), process in zip(replicas, running, strict=True):
        site.wait_until_healthy(container, process, probe(spec))
    hook = spec["lifecycle"]["postStart"]["exec"]["command"]
    published = site.execute(container, *hook, KUBECONFIG=kubeconfig)
    assert published.returncode == 0, published.stderr
    name, port = kubelet.service("inventory")
    site.services[name], other_replica = (container.ports[port] for container, _ in replicas)

    [(gateway, gateway_spec)] = kubelet.pod("gateway")
    gateway_process = site.start(gateway)
    (join, _), (shim, shim_spec) = kubelet.pod("shim")
    assert finished(site.start(join)) == f"Joined as {NODE}.\n"
    site.wait_until_healthy(shim, site.start(shim), probe(shim_spec))
    state = site.volume("state")
    assert state not in [*join.mounts.values(), *shim.mounts.values()]
    assert "GPUFLEET_TOKEN" not in shim.variables

    gateway_process.wait_for('"listening"')
    gateway_name, port = kubelet.service("gateway")
    site.services[gateway_name] = gateway.ports[port]
    for each in (name, gateway_name):
        site.prove_name(each, site.volume("shim-authority") / "ca.crt")
    tls = ssl.create_default_context(cafile=state / "keys/ca.crt")
    with httpx.Client(
        base_url=f"https://{gateway.ports[port]}", verify=tls, trust_env=False, timeout=60
    ) as http:
        for key in ("readinessProbe", "livenessProbe"):
            check = gateway_spec[key]["httpGet"]
            assert (check["scheme"], check["port"]) == ("HTTPS", gateway_spec["ports"][0]["name"])
            assert http.get(check["path"]).status_code == 200
        headers = {
            "Host": gateway_name,
            "Authorization": f"Bearer {(state / 'admin.token').read_text().strip()}",
        }
        until(
            lambda: http.get(f"/v1/instances/{NODE}", headers=headers).raise_for_status().json().get("info")
        )

    with Client(other_replica, state_dir=state, token="", timeout=60) as client:
        client.apply_fleet("cluster", kubernetes=KubernetesCluster(kubeconfig=kubeconfig))
        until(lambda: [each.status for each in client.list_instances()] == [INSTANCE_STATUS_ONLINE] * 2)
        assert [len(each.info.accelerators) for each in client.list_instances()] == [2, 2]
        assert [each.instance for each in client.list_offers(gpu="1").offers] == [f"{NODE}.cluster"]
        with pytest.raises(FailedPreconditionError, match="only observed"):
            client.allocate("1", instance=NODE)

    # With the certificate published, an inventory starts without the API server.
    [(container, _)] = kubelet.pod("inventory")
    assert site.execute(container, *hook, KUBECONFIG=str(site.folder / "absent")).returncode == 0
