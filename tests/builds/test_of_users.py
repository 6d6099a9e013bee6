"""What keeps a user's images and caches their own, and their builds off the host."""

import asyncio
import re

import pytest

from gpufleet.common.v1 import project_pb2 as pb
from tests.support.builds import ADMIN, ALICE, BOB, on_every_docker, unconnected, with_and_without_buildx
from tests.support.docker import RUNC
from tests.support.services import refused

pytestmark = [pytest.mark.xdist_group("building-users"), pytest.mark.shim_only]


@with_and_without_buildx
async def test_a_users_image_is_theirs_alone_under_the_name_that_they_wrote(builds, engine):
    shared = engine.api("GET", "/images/busybox/json")["Id"]
    mine = builds.service("RUN echo alice >/who", image="busybox", tags=["127.0.0.1:9/base"])
    [step] = (await builds.deploy(mine, by=ALICE)).steps
    assert step.container.image == "busybox" and engine.api("GET", "/images/busybox/json")["Id"] == shared
    assert all(tag.startswith("gpufleet.invalid/") for tag in builds.tags())

    who = "cat /who || echo nobody"
    assert [await builds.output("busybox", who, by) for by in (ALICE, BOB, ADMIN)] == [
        "alice\n",
        *["nobody\n"] * 2,
    ]
    child = builds.service("FROM 127.0.0.1:9/base:latest\nRUN cat /who", "child")
    assert "alice" in (await builds.deploy(child, by=ALICE, name="child")).build_output
    async with refused("FAILED_PRECONDITION", "127.0.0.1:9/base"):
        await builds.deploy(child, by=BOB)

    tag, image_id = next(iter(builds.tags().items()))
    for by_id in (image_id, image_id[7:12]):
        async with refused("NOT_FOUND", "lacks the image"):
            await builds.output(by_id, who, BOB)
    for service in (unconnected(image=tag), builds.service(f"FROM {tag}"), builds.service("", tags=[tag])):
        async with refused("INVALID_ARGUMENT", "keeps for itself"):
            await builds.deploy(service, by=BOB)


@on_every_docker
async def test_no_cache_mount_and_no_cached_step_passes_between_users(builds):
    async def seen(by, word, steps=""):
        steps += """
            RUN --mount=type=cache,target=/cache --mount=type=secret,id=word \\
                cat /run/secrets/word >>/cache/words && cp /cache/words /
            """
        await builds.deploy(builds.service(steps, secrets={"word": word}), by=by)
        return await builds.output("built-app", "cat /words", by)

    assert [await seen(ALICE, b"a"), await seen(BOB, b"b"), await seen(ADMIN, b"c")] == ["a", "b", "c"]
    assert await seen(ALICE, b"x") == "a"
    assert await seen(ALICE, b"y", "ENV CHANGED=1") == "ay"


@with_and_without_buildx
async def test_a_dockerfile_cannot_take_what_the_request_may_not_have(builds, engine, tools):
    done = await builds.deploy(builds.service("RUN readlink /proc/self/ns/net"), by=ALICE)
    assert "net:[" in done.build_output and engine.network_namespace() not in done.build_output
    for steps in (
        "RUN --network=host true",
        "RUN --security=insecure true",
        "RUN --mount=type=ssh,required true",
    ):
        async with refused("FAILED_PRECONDITION", "The build of app failed"):
            await builds.deploy(builds.service(steps), by=ALICE)
    before = builds.tags()
    async with refused("PERMISSION_DENIED", "'gpufleet.record', which is gpufleet's to set"):
        await builds.deploy(builds.service("LABEL gpufleet.record={}"), by=ALICE)
    assert builds.tags() == before


@pytest.mark.parametrize("tools", ["docker-26", "docker-26+buildx"])
async def test_the_engine_fetches_no_url_for_a_user_even_from_a_base_images_trigger(builds, engine):
    # The engine has a network namespace of its own, where nothing listens.
    engine.import_image("with-trigger", "ONBUILD ADD http://127.0.0.1:9/file /")
    async with refused("FAILED_PRECONDITION", "denied by policy"):
        await builds.deploy(builds.service("FROM with-trigger"), by=ALICE)


async def test_a_pull_takes_the_name_back_from_a_users_image(builds, monkeypatch):
    async def pull(*_):
        yield {}

    monkeypatch.setattr("gpufleet_docker.engine.Engine.pull", pull)
    await builds.deploy(builds.service("RUN touch /mine", image="busybox"), by=ALICE)
    await builds.deploy(unconnected(pull_policy=pb.PULL_POLICY_ALWAYS), by=ALICE)
    assert await builds.output("busybox", "ls /mine || echo gone", ALICE) == "gone\n" and not builds.tags()


async def test_a_users_oldest_unused_images_are_removed(builds, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.own_images.MOST_OF_A_USER", 1)

    async def build(name, by=ALICE, project=""):
        await builds.deploy(builds.service(f"RUN touch /{name}", image=name), by=by, name=project)
        return sorted(tag.rpartition("/")[2].removesuffix(":latest") for tag in builds.tags())

    await build("of-bob", BOB)
    await build("running", project="other")
    await build("one")
    assert await build("two") == ["of-bob", "one", "running", "two"]
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.own_images.SPARED_DAYS", -2)
    assert await build("three") == ["of-bob", "running", "three", "two"]


async def test_a_cache_of_the_host_or_of_a_stranger_is_ignored(builds, tmp_path):
    caches = {"cache_from": ["127.0.0.1:9/cache"], "cache_to": [f"type=local,dest={tmp_path}/cache"]}
    done = await builds.deploy(builds.service("ENV A=b", **caches), by=ALICE)
    assert "ignores cache_from and cache_to" in done.notes and not (tmp_path / "cache").exists()
    assert "127.0.0.1" not in done.build_output


@pytest.mark.parametrize("tools", ["docker", "docker-26"])
async def test_a_default_runtime_that_hands_out_gpus_does_not_run_a_builds_steps(builds, engine, tmp_path):
    (runtime := tmp_path / "runtime").write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\nexec {RUNC} "$@"')
    runtime.chmod(0o755)

    def restart(settings):
        engine.stop()
        engine.configure(settings)
        engine.start()

    await asyncio.to_thread(
        restart, {"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": str(runtime)}}}
    )
    try:
        await builds.deploy(builds.service("ENV NVIDIA_VISIBLE_DEVICES=all\nRUN true"), by=ALICE)
        [started] = re.findall(r" (?:create|run) .*", (tmp_path / "calls").read_text())
        assert engine.inspect("alice-app-1")["Id"] in started
        engine.clear()
    finally:
        await asyncio.to_thread(restart, {})
