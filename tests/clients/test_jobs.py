"""Jobs through the Python client and through the gateway."""

import asyncio
import json
import os

import pytest

from gpufleet import errors
from gpufleet.client import Client
from gpufleet.common.v1.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_SUCCEEDED, JobSpec, Process
from tests.support.services import online
from tests.support.users import admin_of
from tests.support.waiting import eventually

UNTIL_GO = "echo one; until [ -e go ]; do sleep 0.05; done; echo two; touch done"


@pytest.fixture
async def admin(services, inventory, tree, tmp_path, monkeypatch):
    monkeypatch.setattr("gpufleet._following._RETRY_SECONDS", 0.02)
    tree.add_host("gpu-1")
    shim = await services.shim(tree, processes=True)
    await inventory.add(f"unix:{shim.state_dir}/shim.sock", "gpu-1")
    await inventory.when("gpu-1", online)
    yield admin_of(inventory)
    (tmp_path / "go").touch()


def script(text, folder, **fields):
    process = Process(command=["sh", "-c", text], directory=str(folder), environment={"PATH": os.defpath})
    return JobSpec(process=process, **fields)


async def test_a_followed_log_goes_on_where_it_was(admin, inventory, relay_to, tmp_path):
    [job] = await admin.submit_job(script(UNTIL_GO, tmp_path))
    relay = relay_to(inventory.address)

    def read_until(is_wanted):
        return next(reply for reply in replies if is_wanted(reply))

    with Client(relay.address, token=inventory.token) as client:
        replies = client.stream_job_logs(job.id, follow=True)
        assert (await asyncio.to_thread(read_until, lambda reply: reply.log.data)).log.data == b"one\n"
        with relay.broken():
            await asyncio.to_thread(read_until, lambda reply: "connection is lost" in reply.note)
            (tmp_path / "go").touch()
            await admin.wait_jobs([job.id])
        assert b"".join(reply.log.data for reply in await asyncio.to_thread(list, replies)) == b"two\n"


async def test_waiting_outlasts_a_restart(admin, services, inventory, tmp_path):
    [job] = await admin.submit_job(script(UNTIL_GO, tmp_path, name="long"))
    replies = []
    with Client(str(inventory.address), token="", state_dir=inventory.state_dir) as client:
        stream = client._connection.stream
        client._connection.stream = lambda *given: (replies.append(one) or one for one in stream(*given))
        waiting = asyncio.create_task(asyncio.to_thread(client.wait_jobs, "long"))
        await eventually(lambda: replies)
        await inventory.stop()
        (tmp_path / "go").touch()
        await services.inventory(listen=inventory.address)
        assert [(ended.id, ended.state) for ended in await waiting] == [(job.id, JOB_STATE_SUCCEEDED)]


async def test_waiting_takes_any_number_of_ids_and_keeps_their_order(admin, tmp_path):
    [first] = await admin.submit_job(script(UNTIL_GO, tmp_path))
    ids = [job.id for job in await admin.submit_job(script("", tmp_path, array="0-1000", after=[first.id]))]
    assert (await admin.cancel_jobs(ids[0].partition(".")[0])).cancelled_count == 1001
    ended = await admin.wait_jobs([*reversed(ids), ids[0].removeprefix("job@")])
    assert ([job.id for job in ended], {job.state for job in ended}) == (ids[::-1], {JOB_STATE_CANCELLED})
    assert await admin.wait_jobs([]) == []
    with pytest.raises(errors.NotFoundError):
        await admin.wait_jobs(["nothing"])


async def test_reading_uses_the_admin_token_if_it_is_valid(admin, inventory, tmp_path):
    [job] = await admin.submit_job(script("true", tmp_path))
    (tmp_path / "admin.token").write_text("that of another inventory")
    for state_dir, command in ((inventory.state_dir, ["sh", "-c", "true"]), (tmp_path, [])):
        with Client(str(inventory.address), token="", state_dir=state_dir) as client:
            [listed] = await asyncio.to_thread(list, client.list_jobs(all=True))
            assert listed.command == (await asyncio.to_thread(client.get_job, job.id)).command == command


async def test_the_gateway_serves_jobs(admin, services, inventory, tmp_path):
    http = (await services.gateway(inventory.address)).http
    http.headers["authorization"] = f"Bearer {inventory.token}"

    async def events(path, **query):
        reply = await http.get(path, params=query)
        assert reply.status_code == 200, reply.text
        return [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data:")]

    process = {"command": ["/bin/sh", "-c", "echo $A"], "directory": str(tmp_path), "environment": {"A": "b"}}
    queued = await http.post(
        "/v1/jobs", json={"spec": {"process": process, "array": "1-2", "time_limit": "600s"}}
    )
    ids = [job["id"] for job in queued.json()["jobs"]]
    assert {job["id"] for event in await events("/v1/jobs:wait", ids=ids) for job in event["jobs"]} == set(
        ids
    )
    for path in ("job@1.2", "job%401.2", "1.2"):
        assert (await http.get(f"/v1/jobs/{path}")).json()["id"] == "job@1.2"
    [chunk] = [event for event in await events("/v1/jobs/job@1.2/logs", follow="true") if "log" in event]
    assert chunk["log"]["data"] == "Ygo="
    assert not any("log" in event for event in await events("/v1/jobs/1.2/logs", positions=chunk["position"]))
    assert len((await http.get("/v1/jobs", params={"all": "true"})).json()["jobs"]) == 2
    assert (await http.post("/v1/jobs:cancel", json={"ids": ["job@1"]})).json()["cancelled_count"] == 0
    assert (await http.get("/v1/jobs/job@9")).status_code == 404
