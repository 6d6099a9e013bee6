"""Drift, the CUDA question, offers and expectations, through a real inventory and real shims."""

import json
from collections import Counter
from datetime import date

import pytest

from gpufleet.inventory.v1.fleet_service_pb2 import ApplyFleetRequest, Expectation, Fleet
from gpufleet.inventory.v1.fleet_service_pb2_grpc import FleetServiceStub
from gpufleet_drivers.platforms import Platform
from gpufleet_inventory.drivers.census import Host
from gpufleet_inventory.drivers.drift import Drift
from gpufleet_inventory.fleets.cluster_nodes import ClusterNodes
from gpufleet_inventory.store import database
from gpufleet_inventory.store.transactions import Change
from gpufleet_kubernetes import node_files
from gpufleet_kubernetes.mirror import Report
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree
from tests.support.kubernetes import gpu_node
from tests.support.services import info_of, refused
from tests.support.stores import open_store

NEW, OLD = "580.82.07", "535.183.01"


def codes(instance):
    return [each.code for each in instance.info.problems if each.code.startswith("unexpected")]


@pytest.fixture
def add(services, inventory):
    async def add(name, refresh=60, **nvidia):
        tree = Tree(services.folder / name)
        tree.add_host(name)
        add_nvidia(tree, **{"count": 1} | nvidia)
        await inventory.add((await services.shim(tree, refresh=refresh)).address, name, fleet="lab")
        await inventory.when(name, lambda each: each.HasField("info"))
        return tree

    return add


@pytest.fixture
def fleet_file(tmp_path):
    def write(expect):
        path = tmp_path / "lab.yaml"
        path.write_text(f"ssh_config: {{hosts: []}}\nexpect: {expect}\n")
        return path

    return write


@pytest.fixture
def nodes(tmp_path):
    path, label = tmp_path / "nodes.json", "nvidia.com/cuda.driver-version.full"
    items = [
        gpu_node("new", labels={label: NEW}),
        gpu_node("old", labels={label: "570.86.15"}),
        gpu_node("x"),
    ]
    path.write_text(json.dumps({"kind": "List", "items": items}))
    return path


def test_a_tie_has_no_usual_driver_and_a_jetson_no_branch():
    drivers = [("H100", NEW), ("H100", "580.65.06"), ("Orin", "36.4.0")]
    drift = Drift(
        Host(driver, "lab", Counter([Platform("nvidia", model, driver=driver)]), [], False, False)
        for model, driver in drivers
    )
    groups = (drift.group(key, 1, date(2026, 8, 1)) for key in drift.by_position().values())
    assert [(*finding.hosts, finding.message) for each in groups for finding in each.findings] == [
        ("580.65.06", f"As many of the fleet's H100 hosts have the newer driver {NEW}.")
    ]


async def test_drift_and_the_cuda_question(add, run, services, inventory):
    await add("a", driver=NEW)
    await add("b", driver=NEW, library_version="580.95")
    await add("c", driver=OLD)
    await add("desk", driver="575.51.03", model="RTX4090")
    await inventory.add((await services.peer()).address, "mute")

    groups = json.loads((await run("drivers", "-o", "json")).stdout)["groups"]
    found = {(f["code"], *f["hosts"]) for each in groups for f in each.get("findings", ())}
    assert [(each["version"], each["hosts"]) for each in groups if each["model"] == "H100"] == [
        (OLD, ["c"]),
        (NEW, ["a", "b"]),
    ]
    assert found - {("driver_end_of_life", "c"), ("driver_end_of_life", "a", "b")} == {
        ("odd_driver", "c"),
        ("odd_driver", "desk"),
        ("driver_end_of_life", "desk"),
        ("reboot_needed", "b"),
    }
    checked = await run("drivers", "--check")
    assert f"H100 hosts is {NEW}, on 2 of 3." in checked.stdout and "nothing was checked" in checked.stderr

    http = (await services.gateway(inventory.address)).http
    answer = (await http.get("/v1/drivers:checkCuda?cuda=13.0")).json()["groups"]
    assert [(*each["hosts"], each["fit"], each.get("least_driver")) for each in answer] == [
        ("a", "FIT_RUNS", None),
        ("c", "FIT_FORWARD", "580.65.06"),
        ("b", "FIT_CANNOT", None),
        ("desk", "FIT_CANNOT", "580.65.06"),
        ("mute", "FIT_UNKNOWN", None),
    ]
    first = (await http.get("/v1/drivers?page_size=1")).json()
    rest = (
        await http.get("/v1/drivers", params={"page_token": first["next_page_token"], "sample_size": 1})
    ).json()
    assert [(each["hosts"], each["host_count"]) for each in rest["groups"]] == [(["a"], 2), (["desk"], 1)]
    assert "minor-version  1      c " in (await run("drivers", "--cuda", "12.8")).stdout

    async def offered(*flags):
        return [
            each["instance"]
            for each in json.loads((await run("offer", "-o", "json", *flags)).stdout)["offers"]
        ]

    assert await offered("--cuda", "13.0") == ["a"]
    assert await offered("--cuda", "12.8", "--driver", "<580") == ["c", "desk"]
    assert f"the driver is {OLD}, not >=600" in (await run("offer", "--driver", ">=600")).stdout


async def test_bad_input(run, services, inventory, fleet_file):
    assert "like 12.8" in (await run("drivers", "--cuda", "twelve", status=2)).stderr
    assert "`>=570`" in (await run("offer", "--driver", "new", status=2)).stderr
    assert "like ubuntu" in (await run("drivers", "--image", "../x", status=2)).stderr
    assert "'lob'" in (await run("drivers", "--check", "--fleet", "lob", status=1)).stderr
    refusal = (await run("apply", "-f", fleet_file("{driver: new}"), status=1)).stderr
    assert "lab.yaml:2:18: " in refusal and "`>=570`" in refusal
    async with refused("INVALID_ARGUMENT", "`>=570`"):
        request = ApplyFleetRequest(name="lab", expect=Expectation(driver="new"))
        await FleetServiceStub(inventory.channel).ApplyFleet(request, metadata=inventory.admin)
    peer = await services.peer("watch", info=info_of(name="H\x1b[2J\n", driver="9" * 5000 + "\x1b"))
    await inventory.add(peer.address, "odd")
    await inventory.when("odd", lambda each: each.HasField("info"))
    for flags in ([], ["--cuda", "12.8"]):
        _, row = (await run("drivers", *flags)).stdout.splitlines()
        assert row.isprintable() and "odd" in row


async def test_an_expectation_follows_the_host_and_the_file(add, run, services, inventory, fleet_file):
    tree = await add("a", refresh=0.05, driver=OLD)
    plan = (await run("apply", "-y", "-f", fleet_file('{driver: ">=570", gpu: "H100:2"}'))).stdout
    assert "driver >=570 and gpu H100:2: new" in plan
    assert codes(await inventory.get("a")) == ["unexpected_driver", "unexpected_gpus"]
    assert (
        "expects H100:2, and the host has H100:80GB:1" in (await run("drivers", "--check", status=1)).stdout
    )

    add_nvidia(tree, count=1, driver=NEW)
    await inventory.when("a", lambda each: codes(each) == ["unexpected_gpus"])
    await run("apply", "-y", "-f", fleet_file('{driver: ">=570", gpu: H100}'))
    assert codes(await inventory.get("a")) == []
    await run("drivers", "--check")
    await run("apply", "-y", "-f", fleet_file("{driver: 535}"))
    await run("drivers", "--check", status=1)
    await run("delete", "-y", "-f", fleet_file("{driver: 535}"))
    assert codes(await inventory.get("a")) == []


async def test_a_host_that_differs_is_not_written_again(services, inventory, run, fleet_file):
    await run("apply", "-y", "-f", fleet_file("{driver: 535}"))
    peer = await services.peer("get")
    await inventory.add(peer.address, "a", fleet="lab")
    before = await inventory.when("a", codes)
    await inventory.stop()
    restarted, polls = await services.inventory(), peer.calls.count("GetInstanceInfo")
    after = await restarted.when("a", lambda _: peer.calls.count("GetInstanceInfo") > polls + 3)
    assert after == before


async def test_kubernetes_nodes(run, nodes, tmp_path):
    offers = json.loads((await run("offer", "--nodes", nodes, "--cuda", "13.0", "-o", "json")).stdout)[
        "offers"
    ]
    assert [each["instance"] for each in offers] == ["new"]

    report = Report(nodes={each.name: each for each in node_files.read(nodes)}, is_complete=True)
    with database.opened(tmp_path / "nodes.db") as engine:
        store = open_store(engine)
        store.records(Fleet)
        await store.commit(Change(saved_records=[Fleet(name="k", expect=Expectation(driver=">=580"))]))
        await store.commit(ClusterNodes(store, "k").change_for(report))
        assert [each.name for each in store.cache if codes(each)] == ["old", "x"]
        assert not ClusterNodes(store, "k").change_for(report).updated
