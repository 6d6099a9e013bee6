import re

from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_UNREACHABLE, Instance
from gpufleet_cli.text import fleet, host
from gpufleet_kubernetes.nodes import to_instance
from gpufleet_kubernetes.pods import Claim
from tests.support.kubernetes import GPU, gpu_node, node
from tests.support.services import info_of

SLICE = "nvidia.com/mig-1g.10gb"


def cells(lines):
    return [re.split(r" {2,}", line) for line in lines]


def busy_host():
    instance = Instance(name="host", info=info_of(count=8))
    for number in range(2):
        held = instance.usage.accelerators.add(accelerator_id=f"nvidia-{number}")
        held.holders.add(name="python", user="ana", pid=40 + number)
    return instance


def split_node(cards):
    labels = {f"{GPU}.product": "NVIDIA-H100-80GB-HBM3", f"{GPU}.count": str(cards)}
    return to_instance(node("split", labels, {SLICE: "3"}), [Claim("ml/job", "split", {SLICE: 1})])


def test_the_table_notes_sharing_scheduling_and_use():
    instances = [
        to_instance(gpu_node(count=8, labels={f"{GPU}.replicas": "4"}), [Claim("job", "node", {GPU: 3})]),
        split_node(2),
        to_instance(gpu_node(ready="False", unschedulable=True)),
        to_instance(gpu_node(taints=[{"key": "team", "effect": "NoSchedule"}])),
        busy_host(),
    ]
    assert [fleet.row(each, verbose=True)[2::4] for each in instances] == [
        ["RTXPRO6000:96GB:2", "time-sliced, 3/8 busy"],
        ["H100:80GB:2", "MIG, 1/3 busy"],
        ["RTXPRO6000:96GB:2", "not ready, cordoned"],
        ["RTXPRO6000:96GB:2", "tainted"],
        ["H100:?:8", "2/8 busy"],
    ]


def test_the_notes_column_is_there_only_when_needed_and_fits_a_terminal(monkeypatch):
    monkeypatch.setattr("gpufleet_cli.text.layout.terminal_width", lambda: 80)
    silent = busy_host()
    silent.status = INSTANCE_STATUS_UNREACHABLE
    assert "NOTES" not in next(fleet.table([silent], verbose=True))
    shared = to_instance(gpu_node("gpu-node-12", 8, {f"{GPU}.replicas": "4"}), [Claim("job", "", {GPU: 3})])
    shared.fleet = "research-cluster"
    lines = list(fleet.table([shared, split_node(1)], verbose=True))
    assert (cells(lines)[1][2], lines[2].strip()) == ("RTXPRO6000:96GB:2", "3/8 busy")
    assert ("NOTES" in lines[0], max(map(len, lines)) <= 80) == (True, True)


def test_a_node_shows_its_resources_slices_and_pods():
    shown = cells(host.instance(split_node(2)))
    assert ["Kubernetes", "node split, schedulable"] in shown
    assert [SLICE, "MIG", "3", "3", "1"] in shown
    assert ["0", "-", "-", "NVIDIA-H100-80GB-HBM3, split"] in shown
    assert ["2", "-", "-", "NVIDIA-H100-80GB-HBM3, 1g.10gb slice"] in shown
    assert ["2", "pod ml/job"] in shown
    assert ["1", "-", "-", "1g.10gb slice of #0"] in cells(host.instance(split_node(1)))


def test_a_host_shows_its_holders_certificate_and_ssh_destination():
    instance = busy_host()
    instance.ssh.destination = "ana@gpu-2"
    instance.certificate.expire_time.FromJsonString("2030-01-02T03:04:05Z")
    shown = cells(host.instance(instance))
    assert ["1", "python (ana, pid 41)"] in shown
    assert ["SSH", "ana@gpu-2"] in shown
    assert ["Certificate", "expires 2030-01-02 03:04:05 UTC"] in shown
