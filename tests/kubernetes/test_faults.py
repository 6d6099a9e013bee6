"""Faults that a real API server does not show on demand, from a scripted one."""

import sys

import pytest

from gpufleet.inventory.v1.event_service_pb2 import ListEventsRequest
from gpufleet.inventory.v1.event_service_pb2_grpc import EventServiceStub
from gpufleet.inventory.v1.instance_pb2 import INSTANCE_STATUS_ONLINE, INSTANCE_STATUS_UNREACHABLE
from tests.support.kubernetes import node, write_kubeconfig
from tests.support.scripted_kubernetes import GONE, SECRET
from tests.support.scripted_kubernetes import server as server
from tests.support.services import refused
from tests.support.waiting import eventually


def plugin(code):
    return {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-c", code]}


async def has_node(inventory, name):
    return name in await inventory.names()


@pytest.mark.parametrize("form", ["event", "status"])
async def test_410_gone_leads_to_a_new_list(server, inventory, fleets, form):
    server.nodes.append(node("old"))
    await fleets.apply(server.kubeconfig())
    before = await inventory.get("a")
    await eventually(lambda: server.watching == 2)
    server.nodes[1] = node("new")
    server.gone_once = {"watch"} if form == "status" else set()
    await server.end_watches(*([{"type": "ERROR", "object": GONE}] if form == "event" else []))
    await eventually(lambda: has_node(inventory, "new"))
    assert (await inventory.names(), await inventory.get("a")) == (["a", "new"], before)
    told = (await EventServiceStub(inventory.channel).ListEvents(ListEventsRequest(instance="old"))).events
    assert [(each.kind, each.actor.token_name) for each in told[:1]] == [("host_removed", "")]


async def test_an_expired_page_token_restarts_the_list(server, inventory, fleets):
    server.nodes.append(node("b"))
    server.gone_once = {"continue"}
    await fleets.apply(server.kubeconfig())
    assert await inventory.names() == ["a", "b"]
    assert [each.get("continue") for each in server.requests[:4]] == [None, "1", None, "1"]


async def test_a_watch_resumes_from_its_last_bookmark(server, inventory, fleets):
    await fleets.apply(server.kubeconfig())
    odd = node("b") | {"note": "a line\x85break"}
    bookmark = {"metadata": {"resourceVersion": "7"}}
    await server.end_watches({"type": "ADDED", "object": odd}, {"type": "BOOKMARK", "object": bookmark})
    await eventually(lambda: server.requests[-1].get("resourceVersion") == "7")
    assert await eventually(lambda: has_node(inventory, "b"))


async def test_a_silent_connection_is_given_up(server, inventory, fleets, monkeypatch):
    await fleets.apply(server.kubeconfig())
    for name, seconds in {"WATCH_SECONDS": 0, "GRACE_SECONDS": 0.3}.items():
        monkeypatch.setattr(f"gpufleet_kubernetes.api.{name}", seconds)
    await fleets.apply(server.kubeconfig())
    monkeypatch.setattr("gpufleet_kubernetes.api.ANSWER_SECONDS", 0.3)
    server.is_silent = True
    gone = await inventory.when("a", lambda seen: seen.status == INSTANCE_STATUS_UNREACHABLE)
    assert ("does not answer" in gone.status_message, len(gone.info.accelerators)) == (True, 2)
    server.is_silent = False
    await inventory.when("a", lambda seen: seen.status == INSTANCE_STATUS_ONLINE)


@pytest.mark.parametrize("source", ["kubeconfig", "token file", "plugin"])
async def test_an_expired_token_is_replaced_with_no_outage(server, inventory, fleets, tmp_path, source):
    file = tmp_path / "token"
    code = f"import json; print(json.dumps({{'status': {{'token': open({str(file)!r}).read()}}}}))"
    user = {"kubeconfig": {}, "token file": {"tokenFile": "token"}, "plugin": {"exec": plugin(code)}}[source]
    file.write_text(f"{server.token}\n")
    await fleets.apply(server.kubeconfig(**user))
    before = await inventory.get("a")
    await eventually(lambda: server.watching == 2)
    server.token = f"{SECRET}-2"
    server.nodes.append(node("b"))
    file.write_text(server.token)
    server.kubeconfig(**user)
    await server.end_watches()
    await eventually(lambda: has_node(inventory, "b"))
    assert await inventory.get("a") == before


@pytest.mark.parametrize(
    ("user", "words"),
    [
        ({"token": f"{SECRET}-old"}, "refuses the credential"),
        ({"token": f"{SECRET}\nmore"}, "characters that no token has"),
        ({"token": [SECRET]}, "wrong type"),
        ({"tokenFile": "absent"}, "Cannot read the token file"),
        ({"client-certificate-data": SECRET, "client-key-data": SECRET}, "not valid PEM"),
        ({"auth-provider": {"config": {"id-token": SECRET}}}, "Use an `exec` plugin"),
        ({"exec": plugin(f"raise SystemExit('{SECRET}')")}, "exited with status 1"),
        ({"exec": plugin(f"print('{SECRET}')")}, "printed no credential"),
        ({"exec": plugin("") | {"command": "./absent"}}, "cannot be run"),
    ],
)
async def test_a_bad_credential_is_explained_and_never_quoted(server, fleets, user, words, capfd):
    with pytest.raises(Exception, match="FAILED_PRECONDITION") as refusal:
        await fleets.apply(server.kubeconfig(**user))
    assert words in refusal.value.details()
    assert SECRET not in refusal.value.details() + "".join(capfd.readouterr())


async def test_a_plugin_that_hangs_is_ended(server, fleets, monkeypatch):
    monkeypatch.setattr("gpufleet_kubernetes.credentials.PLUGIN_SECONDS", 0.2)
    async with refused("FAILED_PRECONDITION", "did not finish"):
        await fleets.apply(server.kubeconfig(exec=plugin("import time; time.sleep(60)")))


async def test_bad_settings_are_explained(server, fleets, tmp_path):
    kubeconfig = server.kubeconfig()
    async with refused("FAILED_PRECONDITION", "Did you mean `test`?"):
        await fleets.apply(kubeconfig, context="tset")
    async with refused("FAILED_PRECONDITION", "cannot read a kubeconfig"):
        await fleets.apply(tmp_path)
    async with refused("INVALID_ARGUMENT", "absolute path"):
        await fleets.apply("kubeconfig")
    async with refused("INVALID_ARGUMENT", "needs a name"):
        await fleets.apply(kubeconfig, name="")
    write_kubeconfig(kubeconfig, {}, {})
    async with refused("FAILED_PRECONDITION", "lacks a server"):
        await fleets.apply(kubeconfig)
    kubeconfig.write_text(f"users:\n  token: *{SECRET}\n")
    async with refused("FAILED_PRECONDITION", ":2:10: This is no valid kubeconfig."):
        await fleets.apply(kubeconfig)
    assert await fleets.list() == []
