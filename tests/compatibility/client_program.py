"""A user's program, written against the Python client of release 0.1.0. It needs host `a`, with four GPUs."""

import time
from datetime import timedelta

import pytest

from gpufleet import errors
from gpufleet.client import Client
from gpufleet.common.v1.allocation_pb2 import GpuRequest
from gpufleet.common.v1.project_pb2 import GpuClaim, Project, Service
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE


def until(read, expected):
    deadline = time.monotonic() + 30
    while (seen := read()) != expected:
        assert time.monotonic() < deadline, f"Saw {seen!r}, and not {expected!r}."
        time.sleep(0.05)


def project(name, script):
    gpus = [GpuClaim(request=GpuRequest(spec="1"))]
    service = Service(name=name, image="busybox:latest", replicas=[1], gpus=gpus)
    service.engine_config.update({"Cmd": ["sh", "-c", script], "StopSignal": "SIGKILL"})
    return Project(name=name, services=[service])


def output(replies):
    return b"".join(reply.log.data for reply in replies).decode()


def read_the_fleet(client):
    [instance] = client.list_instances(gpu="H100")
    assert (instance.name, instance.status) == ("a", INSTANCE_STATUS_ONLINE)
    assert len(client.get_instance(instance.id).info.accelerators) == 4
    assert [watched.name for watched in next(client.follow_instances())] == ["a"]
    assert [offer.instance for offer in client.list_offers(gpu="H100:2").offers] == ["a"]
    assert [group.version for group in client.list_drivers()] == [instance.gpu_driver.version]
    with pytest.raises(errors.NotFoundError):
        client.get_instance("absent")
    with Client(token=client.create_token("reader")[1]) as reader:
        assert reader.get_instance("a").id == instance.id
        with pytest.raises(errors.PermissionDeniedError):
            reader.allocate("1")


def allocate_and_cordon(client):
    def allocate():
        return client.allocate("H100:2", owner="ada", lifetime=timedelta(hours=8), request_id="job-1")

    held = allocate()
    assert (held.instance, held.owner, len(held.accelerator_ids)) == ("a", "ada", 2)
    assert allocate() == held
    until(lambda: list(client.list_allocations()), [held])
    with pytest.raises(errors.ResourceExhaustedError):
        client.allocate("3")
    client.release(held.id)
    assert (allocate().id, allocate().ended) == (held.id, True)

    client.cordon("a", reason="fans")
    until(lambda: client.get_instance("a").usage.cordon_reason, "fans")
    client.uncordon("a")
    until(lambda: len(client.list_offers(gpu="4").offers), 1)


def run_and_deploy(client):
    progress = list(client.run_container(project("once", "echo $NVIDIA_VISIBLE_DEVICES; exit 7")))
    assert output(progress).strip() in [gpu.id for gpu in client.get_instance("a").info.accelerators]
    assert [step.exit_code for step in progress if step.HasField("exit_code")] == [7]

    list(client.run_container(project("job", "echo detached; sleep 600"), detach=True))
    app = project("app", "echo deployed; sleep 600")
    [planned] = client.deploy_project(app, validate_only=True)
    list(client.deploy_project(app, plan_id=planned.plan.id))
    expected = [("app", "running"), ("job", "running")]
    until(lambda: sorted((found.project, found.state) for found in client.list_containers()), expected)
    until(lambda: output(client.stream_logs("job")), "detached\n")
    until(lambda: output(client.stream_logs("app", tail=1)), "deployed\n")
    for name in ("job", "app"):
        list(client.remove_project(name))
    until(lambda: list(client.list_containers()), [])


def read_the_events(client):
    kinds = {"host_added", "allocated", "released", "cordoned", "uncordoned", "gpus_taken", "gpus_returned"}
    until(lambda: kinds - {event.kind for event in client.list_events(instance="a").events}, set())


if __name__ == "__main__":
    with Client() as connected:
        for part in (read_the_fleet, allocate_and_cordon, run_and_deploy, read_the_events):
            part(connected)
            print(part.__name__)
