"""Real builds on a shim: Compose's rules, BuildKit's syntax, and what a failure leaves."""

import asyncio
import json
import shutil
from pathlib import Path

import psutil
import pytest

from gpufleet.common.v1 import project_pb2 as pb
from gpufleet.common.v1.build_pb2 import BuildContext
from tests.support.builds import on_every_docker, server_beside, unconnected, with_and_without_buildx
from tests.support.services import refused
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("building"), pytest.mark.shim_only]

ODD = "$HOME ${X:-y} $$ %{z} \"'\\ \n\t\x7f\x85é\U0001f600 &t=x #: --pull"


def programs():
    return [one for one in psutil.Process().children(recursive=True) if _is_client(one)]


def _is_client(process):
    try:
        return "--progress=plain" in process.cmdline()
    except psutil.Error:
        return False


async def until_printed(following, text):
    async for call, progress in following:
        if text in progress.build_output.text:
            return call
    raise AssertionError(f"It never printed {text}")


@on_every_docker
async def test_every_setting_reaches_the_image_and_a_rebuild_recreates_nothing(builds, engine):
    def app():
        return builds.service(
            """
            FROM busybox AS wanted
            ARG ODD
            ARG LD_PRELOAD
            ARG DOCKER_HOST
            COPY hello /out/
            RUN --mount=type=secret,id=token --mount=type=cache,target=/cache --mount=type=bind,target=/in \\
                cat /run/secrets/token && md5sum </run/secrets/token >/out/token && ls /in >/out/listed && \\
                echo -n "$ODD" >/out/odd && echo $LD_PRELOAD $DOCKER_HOST >/out/variables
            FROM busybox
            RUN false
            """,
            files={"hello": "hi\n", "weights": "", ".dockerignore": "weights\n.dockerignore"},
            args={"ODD": ODD, "LD_PRELOAD": "/no.so", "DOCKER_HOST": "unix:///nowhere"},
            secrets={"token": b"hunter22\n"},
            target="wanted",
            labels={"a$b": ODD},
            tags=["example.com:5000/team/app:v1"],
            network="none",
        )

    plan = await builds.deploy(app(), validate_only=True)
    assert "built-app will be built from 3 B of files" in plan.notes
    assert sum(one.HasField("wanted_upload") for one in plan) == 1 and not builds.tags()

    first = await builds.deploy(app())
    assert first.actions == {"demo-app-1": "create"}
    assert "COPY hello" in first.build_output and "***" in first.build_output
    assert "hunter22" not in first.build_output and "gpufleet.invalid" not in first.build_output
    assert sorted(builds.tags()) == ["built-app:latest", "example.com:5000/team/app:v1"]
    assert engine.inspect("demo-app-1")["Config"]["Labels"]["a$b"] == ODD
    assert await builds.output("built-app", "cd /out; cat hello listed variables odd; wc -c <token") == (
        f"hi\nhello\n/no.so unix:///nowhere\n{ODD}36\n"
    )

    again = await builds.deploy(app())
    assert again.actions == {"demo-app-1": "keep"} and "CACHED" in again.build_output
    assert not any(one.HasField("wanted_upload") for one in again)
    assert not list((builds.shim.state_dir / "containers/builds").iterdir())


@pytest.mark.parametrize("tools", ["docker-26", "docker-26+buildx"])
async def test_buildx_takes_heredocs_further_contexts_and_limits(builds, tools):
    steps = """
        FROM base
        COPY --from=data note /
        RUN <<END
        ulimit -n >>/note
        df -k /dev/shm | awk 'NR == 2 { print $2 }' >>/note
        END
        """
    contexts = {"data": builds.context({"note": "hi\n"}), "base": BuildContext(url="docker-image://busybox")}
    limits = {"ulimits": ["nofile=321:400"], "shm_size_bytes": 2**27}
    await builds.deploy(builds.service(steps, additional_contexts=contexts, **limits))
    assert await builds.output("built-app", "cat /note") == "hi\n321\n131072\n"


@on_every_docker
async def test_an_admin_has_the_hosts_network_and_extra_hosts(builds, engine, tools):
    hosts = builds.service("RUN grep '10.1.2.3.*db' /etc/hosts", extra_hosts=["db:10.1.2.3"])
    if tools == "docker-26":
        async with refused("RESOURCE_EXHAUSTED", "`extra_hosts` needs buildx 0.25 or newer"):
            await builds.deploy(hosts, validate_only=True)
    else:
        await builds.deploy(hosts)
    done = await builds.deploy(builds.service("RUN readlink /proc/self/ns/net", network="host"))
    assert engine.network_namespace() in done.build_output


async def test_it_is_pulled_built_or_left_by_composes_rules(builds, engine, monkeypatch):
    pulled = []

    async def pull(real, image, _platform, _login):
        pulled.append(image)
        await real.call("POST", f"/images/{'busybox' if image == 'public' else 'absent'}/tag", repo=image)
        yield {}

    monkeypatch.setattr("gpufleet_docker.engine.Engine.pull", pull)

    def services(word):
        kinds = {
            "public": pb.PULL_POLICY_MISSING,
            "private": pb.PULL_POLICY_MISSING,
            "own": pb.PULL_POLICY_NEVER,
        }
        return [builds.service(f"ENV A={word}", name, name, policy) for name, policy in kinds.items()]

    plan = await builds.deploy(*services("one")[:2], validate_only=True)
    assert "public will be pulled, or if that fails built" in plan.notes
    assert not any(one.HasField("wanted_upload") for one in plan)

    done = await builds.deploy(*services("one"))
    assert pulled == ["public", "private"] and "private cannot be pulled, so it is built" in done.notes
    assert {one.build_output.service for one in done} == {"", "private", "own"}

    again = await builds.deploy(*services("two"))
    assert set(again.actions.values()) == {"keep"} and not again.build_output and len(pulled) == 2
    engine.api("DELETE", "/images/public")


@with_and_without_buildx
async def test_services_share_an_image_and_build_on_each_others(builds, engine):
    def services(word):
        base = builds.service(f"RUN echo {word} >/word", "base")
        tool = builds.service("RUN echo tool >/tool", "tool", policy=pb.PULL_POLICY_NEVER)
        tool.ClearField("replicas")
        steps = "ARG BASE=built-base:latest\nFROM ${BASE}\nCOPY --from=it /tool /"
        app = builds.service(steps, additional_contexts={"it": BuildContext(service="tool")})
        return unconnected("worker", image="built-app", pull_policy=pb.PULL_POLICY_NEVER), app, base, tool

    await builds.deploy(*services("one"))
    again = await builds.deploy(*services("two"))
    assert set(again.actions.values()) == {"recreate"}
    assert {one.build_output.service for one in again} == {"", "base", "app"}
    assert await builds.output("built-app", "cat /word /tool") == "two\ntool\n"
    assert engine.inspect("demo-worker-1")["Image"] == builds.tags()["built-app:latest"]


@with_and_without_buildx
async def test_a_failed_build_tells_its_step_and_changes_nothing(builds, engine):
    await builds.deploy(builds.service("ENV A=1", "a"), builds.service("ENV B=1", "b"))
    before = builds.tags(), [engine.inspect(name)["Id"] for name in engine.names()]
    steps = "ARG KEY\nRUN seq 500; echo no wheel for $((40 + 2)) with $KEY; exit 3"
    broken = builds.service(steps, "b", args={"KEY": "hf_abcdef"})
    async with refused("FAILED_PRECONDITION", "500 | no wheel for 42 with ***"):
        await builds.deploy(builds.service("ENV A=2", "a"), broken)
    assert (builds.tags(), [engine.inspect(name)["Id"] for name in engine.names()]) == before

    async with refused("FAILED_PRECONDITION", "unknown instruction: RNU"):
        await builds.deploy(builds.service("RNU true", "b"))


@with_and_without_buildx
async def test_a_build_shows_no_value_to_the_host_and_ends_with_its_caller(builds, engine, monkeypatch):
    monkeypatch.setenv("OF_THE_SHIM", "hunter22")
    steps = "ARG KEY\nRUN echo begun-$((1 + 1)); exec sleep 6789"
    slow = builds.service(steps, args={"KEY": "hunter22"}, secrets={"token": b"hunter22"})
    call = await until_printed(builds.follow(slow), "begun-2")

    def steps_running():
        return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", "6789"]]

    await eventually(steps_running)
    assert programs() and not any("hunter22" in str([one.cmdline(), one.environ()]) for one in programs())
    stored = (path for path in builds.shim.state_dir.rglob("*") if not path.is_symlink() and path.is_file())
    assert not any(b"hunter22" in path.read_bytes() for path in stored)

    call.cancel()
    await eventually(lambda: not programs() and not steps_running())
    await eventually(lambda: not any((builds.shim.state_dir / "containers/builds").iterdir()))
    assert not builds.tags() and not engine.names()


async def test_builds_wait_their_turn_and_have_a_time_limit(builds, monkeypatch):
    monkeypatch.setattr("gpufleet_shim.runtimes.docker.building.MOST_AT_ONCE", 1)
    following = builds.follow(builds.service("RUN echo begun-$((1 + 1)); sleep 600"), name="slow")
    call = await until_printed(following, "begun-2")
    async for _, progress in builds.follow(builds.service("ENV A=b", "next")):
        if "waits for other builds" in progress.note:
            call.cancel()
    assert call.cancelled() and list(builds.tags()) == ["built-next:latest"]

    monkeypatch.setattr("gpufleet_shim.runtimes.docker.building.LONGEST_SECONDS", 0.36)
    async with refused("FAILED_PRECONDITION", "ended after 0.0001 hours"):
        await builds.deploy(builds.service("RUN sleep 600"))
    await eventually(lambda: not programs())


async def test_many_projects_build_at_once(builds):
    def deploy(name):
        return builds.deploy(builds.service("COPY word /", name, files={"word": name}), name=name)

    await asyncio.gather(*map(deploy, names := [f"p{number}" for number in range(6)]))
    assert [await builds.output(f"built-{name}", "cat /word") for name in names] == names


async def test_images_that_were_replaced_do_not_pile_up(builds, engine):
    for number in range(4):
        await builds.deploy(builds.service(f"ENV A={number}"))
    # Busybox, the newest, and the one that still ran while that was built.
    assert len(engine.api("GET", "/images/json")) == 3


async def test_a_host_that_cannot_build_says_why_and_still_runs_what_it_has(builds, monkeypatch, tmp_path):
    await builds.deploy(builds.service("ENV A=b"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    async with refused("RESOURCE_EXHAUSTED", "finds no `docker` program"):
        await builds.deploy(builds.service("ENV A=c"), validate_only=True)
    (program := tmp_path / "docker").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo Docker version 28.2.2'
    )
    program.chmod(0o755)
    async with refused("RESOURCE_EXHAUSTED", "docker lacks buildx"):
        await builds.deploy(builds.service("ENV A=c"))
    kept = await builds.deploy(builds.service("ENV A=c", policy=pb.PULL_POLICY_NEVER))
    assert kept.actions == {"demo-app-1": "keep"}


async def test_services_that_build_on_each_other_in_a_ring_are_refused(builds):
    ring = builds.service("FROM built-b", "a"), builds.service("FROM built-a", "b")
    async with refused("INVALID_ARGUMENT", "in a ring"):
        await builds.deploy(*ring, validate_only=True)


@with_and_without_buildx
async def test_the_engine_fetches_a_url_and_signs_in_with_the_requests_login_alone(
    builds, engine, tools, tmp_path, monkeypatch
):
    files = builds.context({"word": "far", "other.Dockerfile": "FROM busybox\nCOPY word /named"})
    archive = Path(shutil.make_archive(tmp_path / "context", "gztar", files.path))
    with server_beside(engine, archive) as (address, logins):
        url = BuildContext(url=f"http://{address}/context.tar")
        named = builds.service("", "named", context=url, dockerfile_inline="", dockerfile="other.Dockerfile")
        settings = {"files": {"word": "far"}} if tools == "docker" else {"context": url}
        await builds.deploy(named, builds.service("FROM built-named\nCOPY word /inline", **settings))
        assert await builds.output("built-app", "cat /named /inline") == "farfar"

        (tmp_path / "config.json").write_text(json.dumps({"auths": {address: {"auth": "dGhlOnNoaW0="}}}))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        login = pb.RegistryCredential(registry=address, username="ana", password="pw")
        for credentials in ([login], []):
            async with refused("FAILED_PRECONDITION", f"{address}/private"):
                await builds.deploy(builds.service(f"FROM {address}/private"), credentials=credentials)
        assert set(logins.read_text().splitlines()[1:]) == {"None", "Basic YW5hOnB3"}
