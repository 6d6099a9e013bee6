"""A real etcd and kube-apiserver on loopback, and the objects to put in them."""

import contextlib
import json
import secrets
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support import needs
from tests.support.ports import free_address
from tests.support.waiting import until

GPU = "nvidia.com/gpu"
DRA_DRIVER = "gpu.nvidia.com"
RTX_PRO_6000 = "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Edition"


def node(name="node", labels=None, resources=None, allocatable=None, ready="True", **spec):
    capacity = {"cpu": "16", "memory": "64Gi", "pods": "110"} | (resources or {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": spec,
        "status": {
            "capacity": capacity,
            "allocatable": capacity | (allocatable or {}),
            "conditions": [{"type": "Ready", "status": ready}],
        },
    }


def gpu_node(name="node", count=2, labels=None, **options):
    return node(name, {f"{GPU}.product": RTX_PRO_6000} | (labels or {}), {GPU: str(count)}, **options)


def container(count, resource=GPU, name="main", **fields):
    return {"name": name, "image": "none", "resources": {"limits": {resource: str(count)}}, **fields}


def pod(name, node_name, *containers, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"nodeName": node_name, "containers": list(containers), **spec},
    }


def device(name, memory="81559Mi", fields=None, **attributes):
    """As NVIDIA's DRA driver publishes it."""
    attributes = {"type": "gpu", "productName": "NVIDIA H100 80GB HBM3"} | attributes
    return {
        "name": name,
        "attributes": {key: {"string": value} for key, value in attributes.items() if value},
        "capacity": {"memory": {"value": memory}},
        **(fields or {}),
    }


def resource_slice(name, node_name, *devices, driver=DRA_DRIVER, generation=1, **spec):
    pool = {"name": node_name, "generation": generation, "resourceSliceCount": 1}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name},
        "spec": {"driver": driver, "nodeName": node_name, "pool": pool, "devices": list(devices), **spec},
    }


def resource_claim(name, pool, *devices, driver=DRA_DRIVER, **result):
    """Allocated, and reserved for a pod of the same name."""
    results = [
        {"request": "gpu", "driver": driver, "pool": pool, "device": each, **result} for each in devices
    ]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": "default"},
        "status": {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "name": name}],
        },
    }


def write_kubeconfig(path, cluster, user):
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    }
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(config))
    return draft.replace(path)


def _self_signed(key_pem):
    """For the manifest's service account."""
    key, now = serialization.load_pem_private_key(key_pem, None), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=system:serviceaccount:gpufleet:gpufleet")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class Cluster:
    """RBAC is on, and the shipped manifest is applied."""

    def __init__(self, folder):
        self.folder, self.address = folder, free_address()
        self._admin_token, self._etcd_url = secrets.token_hex(16), f"http://{free_address()}"
        self._certificate = folder / "certs" / "apiserver.crt"
        self._etcd = self._server = self.admin = None
        self._controllers = []

    def start(self):
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self.folder / "accounts.key").write_bytes(key)
        self.client_key, self.client_certificate = key, _self_signed(key)
        (self.folder / "clients.crt").write_bytes(self.client_certificate)
        (self.folder / "tokens.csv").write_text(f"{self._admin_token},admin,1,system:masters\n")
        self._etcd = self._run(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls=http://{free_address()}",
            "--unsafe-no-fsync",
        )
        self.start_server()
        self.kubectl("apply", "-f", needs.PROJECT / "deploy/kubernetes/rbac.yaml")

    def start_server(self, *flags):
        self._server = self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.address.partition(':')[2]}",
            f"--cert-dir={self._certificate.parent}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            f"--client-ca-file={self.folder / 'clients.crt'}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--endpoint-reconciler-type=none",
            f"--service-account-key-file={self.folder / 'accounts.key'}",
            f"--service-account-signing-key-file={self.folder / 'accounts.key'}",
            "--service-account-issuer=https://localhost",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            *flags,
        )
        until(self._is_ready)

    def start_controllers(self):
        """The scheduler, and the controllers that a Job needs. None looks for a node's heartbeat."""
        config = self.kubeconfig(self.folder / "controllers.json", token=self._admin_token)
        flags = (f"--kubeconfig={config}", "--secure-port=0", "--leader-elect=false", "--kube-api-qps=500")
        wanted = "job,garbagecollector,podgc,resourcequota,resourceclaim-controller,ttl-after-finished"
        self._controllers = [
            self._run("kube-scheduler", *flags),
            self._run("kube-controller-manager", *flags, f"--controllers={wanted}"),
        ]

    def kill_server(self):
        self._server.kill()
        self._server.wait()

    def close(self):
        for process in filter(None, (*self._controllers, self._server, self._etcd)):
            process.kill()
            process.wait()
        if self.admin:
            self.admin.close()

    def kubeconfig(self, path, address=None, **user):
        """By default, with the manifest's service account."""
        cluster = {
            "server": f"https://{address or self.address}",
            "certificate-authority": str(self._certificate),
        }
        return write_kubeconfig(path, cluster, user or {"token": self.token()})

    def kubectl(self, *arguments):
        config = self.kubeconfig(self.folder / "admin.json", token=self._admin_token)
        command = [needs.program("kubectl"), f"--kubeconfig={config}", f"--cache-dir={self.folder / 'cache'}"]
        return subprocess.run([*command, *arguments], check=True, capture_output=True, text=True).stdout

    def token(self, account="gpufleet"):
        path = f"/api/v1/namespaces/gpufleet/serviceaccounts/{account}/token"
        return self.admin.post(path, json={"spec": {}}).raise_for_status().json()["status"]["token"]

    def create(self, *objects):
        for each in objects:
            if each["kind"] == "ResourceClaim":
                self._create_claim(each)
            else:
                self.admin.post(self._path(each["kind"]), json=each).raise_for_status()

    def patch(self, kind, name, **changes):
        path = f"{self._path(kind)}/{name}{'/status' if 'status' in changes else ''}"
        headers = {"content-type": "application/merge-patch+json"}
        self.admin.patch(path, content=json.dumps(changes), headers=headers).raise_for_status()

    def delete(self, kind, name=""):
        """Without a name, all of them."""
        path = f"{self._path(kind)}/{name}".rstrip("/")
        self.admin.delete(path, params={"gracePeriodSeconds": 0}).raise_for_status()

    def _create_claim(self, claim):
        """In the scheduler's two steps, and with the fields that the server insists on."""
        name, status = claim["metadata"]["name"], claim["status"]
        spec = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRA_DRIVER}}]}}
        self.admin.post(self._path("ResourceClaim"), json=claim | {"spec": spec}).raise_for_status()
        users = [each | {"uid": each["name"]} for each in status["reservedFor"]]
        self.patch("ResourceClaim", name, status=status | {"reservedFor": users})

    def _path(self, kind):
        if kind.startswith("Resource"):
            namespace = "namespaces/default/" if kind == "ResourceClaim" else ""
            return f"/apis/resource.k8s.io/v1/{namespace}{kind.lower()}s"
        if kind.startswith("ClusterRole"):
            return f"/apis/rbac.authorization.k8s.io/v1/{kind.lower()}s"
        namespace = {"Pod": "namespaces/default/", "ServiceAccount": "namespaces/gpufleet/"}.get(kind, "")
        return f"/api/v1/{namespace}{kind.lower()}s"

    def _run(self, program, *arguments):
        with (self.folder / f"{program}.log").open("a") as log:
            return subprocess.Popen([needs.program(program), *arguments], stdout=log, stderr=log)

    def _is_ready(self):
        assert self._server.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
        with contextlib.suppress(OSError, httpx.TransportError):
            self.admin = self.admin or httpx.Client(
                base_url=f"https://{self.address}",
                headers={"authorization": f"Bearer {self._admin_token}"},
                verify=ssl.create_default_context(cafile=self._certificate),
                trust_env=False,
                timeout=60,
            )
            return all(self.admin.get(path).is_success for path in ("/readyz", "/api/v1/namespaces/default"))
        return False
