"""Which jobs can be pods, and what their pods are given."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.common.v1.job_pb2 import JobSpec
from gpufleet.common.v1.user_pb2 import User
from gpufleet_docker.user_settings import GRANTS
from gpufleet_inventory.scheduling.clusters import why_no_pod, why_not_on
from gpufleet_kubernetes.jobs import objects, placement, settings, states
from gpufleet_kubernetes.jobs.manifests import Manifests
from gpufleet_rpc.errors import FailedPreconditionError
from tests.support.kubernetes import DRA_DRIVER, GPU, device, gpu_node, node, resource_slice
from tests.support.kubernetes_jobs import decoded, job_spec, start_request
from tests.support.kubernetes_nodes import gfd, read

GRANTED_ALL = User(name="ann", grants=GRANTS, mounts=[{"path": "/"}])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "host", "0:0", "A=b", "/:/x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)


def some_of(keys):
    return st.dictionaries(st.sampled_from(keys.split()), VALUES, max_size=2)


def pod_of(spec, demand=None, **fields):
    return Manifests("uid", start_request("one", spec, **fields), demand).job({})["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (JobSpec(process={"command": ["true"]}), "only a job that has an image"),
        (job_spec(nodes=2), "several nodes"),
        (job_spec(gpu={"accelerator_ids": ["0"]}), "named by id"),
        (job_spec({"HostConfig": {"Binds": ["/data:/data"]}}), "a volume or a host path"),
        (job_spec({"HostConfig": {"PortBindings": {"80/tcp": [{}]}}}), "a published port"),
        (job_spec({"HostConfig": {"NetworkMode": "none"}}), "the network mode 'none'"),
        (job_spec({"HostConfig": {"privileged": True}}), "the setting 'privileged'"),
        (job_spec({"User": "ann"}), "not given by its number"),
        (job_spec({"Cmd": "true"}), "a value of that type for 'Cmd'"),
        (job_spec({"Entrypoint": [""]}), "no command"),
        (job_spec({"Env": ["A B=s3cret"]}), "a variable whose name"),
        (job_spec({"Env": ["A=" + "x" * 2**20]}), "KiB of variables"),
    ],
)
def test_what_has_no_pod_form_is_named(spec, words):
    assert words in why_no_pod(spec, None)


@pytest.mark.parametrize(
    ("setting", "field"),
    [
        ({"IpcMode": "host"}, "hostIPC"),
        ({"PidMode": "host"}, "hostPID"),
        ({"NetworkMode": "host"}, "hostNetwork"),
        ({"Privileged": True}, "privileged"),
        ({"CapAdd": ["cap_sys_admin"]}, "SYS_ADMIN"),
    ],
)
def test_only_an_admin_gets_privileges_whatever_a_user_was_granted(setting, field):
    spec = job_spec({"HostConfig": setting})
    assert field in json.dumps(pod_of(spec))
    assert "a user may not have" in why_no_pod(spec, GRANTED_ALL)


@given(
    some_of("Cmd Entrypoint Env User WorkingDir Volumes"),
    some_of("Binds Mounts CapAdd GroupAdd IpcMode NetworkMode PidMode Privileged ShmSize ReadonlyRootfs"),
)
def test_a_users_pod_is_closed_whatever_the_settings(config, host):
    spec = job_spec(config | {"HostConfig": host})
    if not why_no_pod(spec, GRANTED_ALL):
        pod = pod_of(spec, user="ann")
        assert not re.search(r'"(host[A-Z]\w+|privileged|capabilities|serviceAccountName)"', json.dumps(pod))
        assert pod["automountServiceAccountToken"] is False


@given(st.text("$(){}A_1 é", max_size=8))
def test_a_kubelet_expands_a_command_to_what_was_written(word):
    def expanded(match):
        """As in Kubernetes' third_party/forked/golang/expansion, which takes one byte for a character."""
        return "$" if match[1] == "$" else match[0] if match[1].isascii() and match[1] != "(" else "spoilt"

    [sent] = settings.of(job_spec({"Cmd": [word]}), is_user=True).container["args"]
    assert re.sub(r"\$(.)", expanded, sent) == word


def test_an_empty_entrypoint_leaves_the_command_alone():
    container = settings.of(job_spec({"Entrypoint": [""], "Cmd": ["a", "b"]}), is_user=False).container
    assert (container["command"], "args" in container) == (["a", "b"], False)


def test_what_may_be_exceeded_is_only_requested():
    spec, demand = job_spec(cpus=2, memory_mib=64, may_exceed=True), placement.Demand(GPU, 2, "nvidia")
    assert pod_of(spec, demand)["containers"][0]["resources"] == {
        "requests": {"cpu": "2000m", "memory": "64Mi", GPU: "2"},
        "limits": {GPU: "2"},
    }


def test_a_pod_without_nvidia_gpus_sees_none():
    request = start_request("one", job_spec({"Env": ["NVIDIA_VISIBLE_DEVICES=all"]}), accelerator_ids=[])
    [secret] = Manifests("uid", request, None).secrets("job-uid")
    assert decoded(secret)["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_a_pod_cannot_ask_for_several_shares_or_for_one_model_of_several():
    both = [f"{GPU}#0", f"{GPU}#1"]
    shared = read(gpu_node(count=8, labels=gfd(count=2, replicas=4, sharing_strategy="time-slicing")))
    assert (why_not_on(shared, both[:1]), why_not_on(read(gpu_node()), both)) == ("", "")
    assert "shared" in why_not_on(shared, both)
    mixed = read(
        node(), resource_slice("s", "node", device("gpu-0"), device("gpu-1", productName="NVIDIA L4"))
    )
    assert "several models" in why_not_on(mixed, [f"{DRA_DRIVER}/gpu-0"])
    sliced = read(node(), resource_slice("s", "node", device("mig-0", type="mig", profile="1g.10gb")))
    assert "only whole cards" in why_not_on(sliced, [f"{DRA_DRIVER}/mig-0"])


def test_a_selector_becomes_an_affinity():
    found = placement.requirements("a=1, b==, c != 3,d in (x, y),e notin(z),f,!g.io/h,index>2")
    assert [tuple(requirement.values()) for requirement in found] == [
        *(("a", "In", ["1"]), ("b", "In", [""]), ("c", "NotIn", ["3"]), ("d", "In", ["x", "y"])),
        *(("e", "NotIn", ["z"]), ("f", "Exists"), ("g.io/h", "DoesNotExist"), ("index", "Gt", ["2"])),
    ]


@pytest.mark.parametrize("key", ["main", "domain", "notin-use", "a/in"])
def test_a_key_may_look_like_an_operator(key):
    assert list(placement.requirements(key)) == [{"key": key, "operator": "Exists"}]


@given(st.text("ain !=<>(),", max_size=12))
def test_any_selector_is_translated_or_refused(selector):
    try:
        assert all(requirement["key"] in selector for requirement in placement.requirements(selector))
    except FailedPreconditionError as error:
        assert "selector" in str(error)


@given(
    some_of("phase reason message startTime conditions containerStatuses"),
    some_of("exitCode reason startedAt"),
)
def test_any_status_of_a_pod_has_an_ending(status, terminated):
    metadata = {"annotations": {"gpufleet/asked": '{"id": "one"}'}}
    status = {"containerStatuses": [{"name": "job", "state": {"terminated": terminated}}]} | status
    pod = objects.pod_of({"metadata": metadata, "status": status})
    assert states.ended(pod.asked, None, pod).ending
