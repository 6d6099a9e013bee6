import base64
import os

import pytest

from gpufleet.common.v1.project_pb2 import RegistryCredential
from gpufleet_compose import credentials
from gpufleet_rpc.errors import FailedPreconditionError


@pytest.fixture(autouse=True)
def own_docker_config(folder, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(folder.path))
    monkeypatch.setenv("PATH", f"{folder.path}:{os.environ['PATH']}")


def add_helper(folder, name, script):
    folder.write(f"docker-credential-{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)


def auth(text):
    return {"auth": base64.b64encode(text.encode()).decode()}


def test_only_the_logins_of_the_images_are_taken(folder):
    assert credentials.for_images(["a"]) == []
    auths = {
        "https://index.docker.io/v1/": auth("me:pass:word"),
        "token.example": {"identitytoken": "t"},
        "empty.example": {},
        "other.example": auth("not:wanted"),
    }
    folder.write("config.json", {"auths": auths})
    assert credentials.for_images(["a", "b/c", "token.example/a", "empty.example/a", "new.example/a"]) == [
        RegistryCredential(registry="docker.io", username="me", password="pass:word"),
        RegistryCredential(registry="token.example", identity_token="t"),
    ]


def test_a_registrys_own_helper_beats_the_store(folder):
    add_helper(folder, "store", """printf '{"Username": "%s", "Secret": "%s"}' "$1" "$(cat)" """)
    add_helper(folder, "own", """echo '{"Username": "<token>", "Secret": "t"}'""")
    folder.write("config.json", {"credsStore": "store", "credHelpers": {"own.example": "own"}})
    assert credentials.for_images(["a", "own.example/a"]) == [
        RegistryCredential(registry="docker.io", username="get", password="https://index.docker.io/v1/"),
        RegistryCredential(registry="own.example", identity_token="t"),
    ]


@pytest.mark.parametrize("script", [None, "exit 1", "echo nonsense", "echo []", "exec sleep 600"])
def test_a_failing_helper_does_not_stop_a_public_image(folder, monkeypatch, script):
    monkeypatch.setattr(credentials, "HELPER_SECONDS", 0.2)
    if script:
        add_helper(folder, "broken", script)
    folder.write("config.json", {"credsStore": "broken"})
    assert credentials.for_images(["a"]) == []


@pytest.mark.parametrize("content", ["{", "[]", {"auths": {"docker.io": {"auth": "hunter2"}}}])
def test_a_damaged_config_is_named_and_not_quoted(folder, content):
    folder.write("config.json", content)
    with pytest.raises(FailedPreconditionError, match=r"config\.json") as caught:
        credentials.for_images(["a"])
    assert "hunter2" not in str(caught.value)
