"""What a request to build may hold, and how a Dockerfile is read."""

import contextlib
import random

import pytest

from gpufleet.common.v1.build_pb2 import Build, BuildContext
from gpufleet.common.v1.project_pb2 import Service
from gpufleet.common.v1.upload_pb2 import Upload
from gpufleet_docker import images
from gpufleet_rpc.errors import (
    FailedPreconditionError,
    GpufleetError,
    InvalidArgumentError,
    PermissionDeniedError,
)
from gpufleet_shim.runtimes.docker import building_dockerfile, building_rules

URL = BuildContext(url="https://example.com/app.git#main:sub")
DOCKERFILE = """\
# syntax=docker/dockerfile:1.2
ARG TAG=1 NAME="team/base"
ARG BASE=${NAME}:${TAG}
FROM --platform=$BUILDPLATFORM $BASE AS tools
ARG TAG=later
from ${OTHER:-alpine} as alpine
FROM \\
    tools
COPY --chown=1:1 --from=alpine /a /a
COPY --from=0 /a /a
RUN --mount=type=cache,target=/c \\
    --mount=type=bind,from=wheels:v1,target=/w pip install --from=nothing
RUN python <<END
from torch import nn
END
ADD --chown=1:1 app-${TAG}.tar $HOME/
FROM scratch
"""


def check(user_name="", image="app", platform="", **settings):
    usual = {"context": BuildContext(upload=Upload(id="1")), "dockerfile_inline": "FROM busybox"}
    service = Service(name="app", image=image, platform=platform, build=Build(**usual | settings))
    building_rules.check(service, user_name)


@pytest.mark.parametrize(
    "settings",
    [
        {"image": "App"},
        {"image": "app@sha256:00"},
        {"tags": ["--push"]},
        {"tags": ["GPUFLEET.invalid/a/b"]},
        {"platform": "-o"},
        {"target": "--output=/etc"},
        {"network": "container:other"},
        {"entitlements": ["fs.read=/"]},
        {"extra_hosts": ["a:1.2.3.4\nb"]},
        {"ulimits": ["nofile=many"]},
        {"args": {"A=b": "c"}},
        {"args": {"A": "hunter22\0"}},
        {"labels": {"gpufleet.record": "{}"}},
        {"secrets": {"a,src=/etc/shadow": b""}},
        {"context": BuildContext(path="/etc")},
        {"context": BuildContext(upload=Upload(id="1", is_file=True))},
        {"context": BuildContext(service="other")},
        *({"context": BuildContext(url=url)} for url in ("/etc", "-", "file:///etc", "ssh://-o:hunter22@a")),
        *({"additional_contexts": {"a": BuildContext(url=url)}} for url in ("oci-layout:///etc", "target:b")),
        {"additional_contexts": {"a=b": URL}},
        {"dockerfile_inline": "", "dockerfile": "Dockerfile"},
        *(
            {"context": URL, "dockerfile_inline": "", "dockerfile": path}
            for path in ("/etc/shadow", "a/../../b", "cwd://config.json", "-")
        ),
    ],
)
def test_nobody_may_name_the_hosts_files_or_add_an_option(settings):
    with pytest.raises(InvalidArgumentError) as refusal:
        check(**settings)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"network": "host"},
        {"entitlements": ["network.host"]},
        {"ulimits": ["rtprio=99:99"]},
        {"context": URL},
        {"additional_contexts": {"a": URL}},
        {"additional_contexts": {"docker.io/docker/dockerfile:1": BuildContext(service="mine")}},
        *({"args": {f"BUILDKIT_{name}": "x"}} for name in ("SYNTAX", "CACHE_MOUNT_NS", "SANDBOX_HOSTNAME")),
        *(
            {"dockerfile_inline": text}
            for text in (
                "\ufeff#\xa0SYNTAX = example.com/frontend\r\nFROM a",
                "#!/bin/sh\n// syntax=docker/dockerfile-mine\n",
                '#!/bin/sh\n {"syntax": "mine"}',
                "FROM a\nADD --chmod=755 https://example.com/a /a",
                'FROM a\nadd ["git@example.com:a.git", "/a"]',
                "FROM a\nA\\\n# gap\nDD \\\r\n h'tt'p://example.com /a",
                "FROM a\nARG U\nADD ${U} /a",
                "FROM a\nARG REST\nADD h\\t$REST /a",
            )
        ),
    ],
)
def test_only_an_admin_may_reach_the_hosts_network_or_choose_a_frontend(settings):
    check(**settings)
    with pytest.raises(PermissionDeniedError, match="only an admin may"):
        check("alice", **settings)


def test_a_context_that_cannot_be_sent_gives_the_clients_reason():
    with pytest.raises(FailedPreconditionError, match="It is too large"):
        check(context=BuildContext(upload=Upload(refusal="It is too large.")), dockerfile_inline="")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_bases_of_a_dockerfile_are_found_and_replaced(line_end):
    text, args = DOCKERFILE.replace("\n", line_end), {"TAG": "2"}
    check("alice", dockerfile_inline=f"\ufeff{text}", args={"BUILDKIT_INLINE_CACHE": "1"})
    assert building_dockerfile.bases(text, args) == ["team/base:2", "alpine", "wheels:v1"]
    replaced = building_dockerfile.with_bases(
        text, args, {"team/base:2": "A", "wheels:v1": "B", "tools": "C"}
    )
    assert replaced == text.replace("$BASE", "A").replace("wheels:v1", "B")
    assert building_rules.with_current_frontend(text).splitlines() == text.replace(":1.2", ":1").splitlines()


@pytest.mark.parametrize("spelling", ["app", "app:latest", "library/app", "index.docker.io/library/app"])
def test_an_image_has_one_full_name(spelling):
    assert images.in_full(spelling) == "docker.io/library/app:latest"
    assert images.in_full(f"localhost:5000/{spelling}").startswith("localhost:5000/")


def test_any_text_is_read_or_refused_and_is_changed_only_where_asked():
    chance, words = random.Random(1), [*DOCKERFILE.split(" "), *"\n\\\"'${}, \t\r\0é", "ARG A=$A$A\n"]
    texts = [" ".join(chance.choices(words, k=30)) for _ in range(500)]
    starts, floods = (
        ("", "FROM ", "ADD ", "RUN --"),
        (" ", "\\\n", ",$", " --a", "#\n", "ARG A=x$A$A\n", "${"),
    )
    for text in [*texts, *(start + flood * 20_000 for start in starts for flood in floods)]:
        with contextlib.suppress(GpufleetError):
            check("alice", dockerfile_inline=text)
        assert all(map(images.is_valid, building_dockerfile.bases(text, {})))
        assert building_dockerfile.with_bases(text, {}, {}) == text
