import pytest

from gpufleet.common.v1.build_pb2 import Build, BuildContext
from gpufleet.common.v1.project_pb2 import PullPolicy
from gpufleet_rpc.errors import FailedPreconditionError


def test_every_key(folder):
    folder.write("key.bin", "key")
    content = """
        services:
          base: {build: base}
          App:
            build:
              context: ../src
              dockerfile: docker/Dockerfile.gpu
              target: final
              args: [A=1, FROM_ENVIRONMENT, UNSET]
              labels: {a: b}
              tags: [app:1]
              cache_from: [app:cache]
              cache_to: [type=inline]
              no_cache: true
              pull: true
              network: none
              extra_hosts: {mirror: 192.0.2.1}
              shm_size: 1k
              ulimits: {nofile: {soft: 1, hard: 2}}
              privileged: true
              platforms: [linux/arm64]
              ssh: []
              secrets: [token, {source: key, target: other}]
              additional_contexts: {a: ./a, b: "docker-image://busybox", c: "service:base"}
        secrets: {token: {environment: FROM_ENVIRONMENT}, key: {file: key.bin}}
        """
    loaded = folder.load(content, environment={"FROM_ENVIRONMENT": "2"})
    service = loaded.project.services[1]
    assert (service.image, service.platform, loaded.warnings) == ("stack-app", "linux/arm64", [])
    assert service.build == Build(
        context=BuildContext(path=str(folder.path.parent / "src")),
        dockerfile="docker/Dockerfile.gpu",
        target="final",
        args={"A": "1", "FROM_ENVIRONMENT": "2"},
        labels={"a": "b"},
        tags=["app:1"],
        cache_from=["app:cache"],
        cache_to=["type=inline"],
        no_cache=True,
        pull=True,
        network="none",
        extra_hosts=["mirror:192.0.2.1"],
        shm_size_bytes=1024,
        ulimits=["nofile=1:2"],
        entitlements=["security.insecure"],
        secrets={"token": b"2", "other": b"key"},
        additional_contexts={
            "a": BuildContext(path=str(folder.path / "a")),
            "b": BuildContext(url="docker-image://busybox"),
            "c": BuildContext(service="base"),
        },
    )


@pytest.mark.parametrize("url", ["https://example.com/a.git#main:docker", "git@example.com:a/b.git"])
def test_a_url_is_left_to_the_engine(folder, url):
    assert folder.service(f"build: '{url}'").build.context == BuildContext(url=url)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("build: .", "NEVER"),
        ("build: ., pull_policy: always", "NEVER"),
        ("build: ., pull_policy: build", "BUILD"),
        ("build: ., image: a", "UNSPECIFIED"),
        ("build: ., image: a, pull_policy: always", "ALWAYS"),
        ("build: ., image: a, pull_policy: build", "BUILD"),
        ("image: a, pull_policy: build", "NEVER"),
        ("image: a, pull_policy: daily", "ALWAYS"),
        ("image: a, pull_policy: every_1h30m", "ALWAYS"),
    ],
)
def test_when_an_image_is_pulled_or_built(folder, keys, expected):
    [service] = folder.load(f"services: {{a: {{{keys}}}}}").project.services
    assert PullPolicy.Name(service.pull_policy) == f"PULL_POLICY_{expected}"


def test_a_missing_secret_is_left_out_and_a_large_one_is_refused(folder):
    keys, rest = "build: {secrets: [a, b]}", "secrets: {a: {environment: A}, b: {file: b}}"
    loaded = folder.load_service(keys, rest)
    assert (dict(loaded.project.services[0].build.secrets), len(loaded.warnings)) == ({}, 2)
    folder.write("b", "b" * 600_000)
    with pytest.raises(FailedPreconditionError, match="at most 512,000 bytes"):
        folder.load()


def test_a_base_image_comes_along_without_its_containers(folder):
    content = """
        services:
          base: {build: ., profiles: [never], ports: [80]}
          app: {build: {additional_contexts: [base=service:base]}}
        """
    project = folder.load(content).project
    assert [(each.name, each.replicas) for each in project.services] == [("base", []), ("app", [1])]
    assert (project.disabled_services, project.services[0].HasField("build")) == (["base"], True)
    with pytest.raises(FailedPreconditionError, match="wait for each other"):
        folder.load(content.replace("build: .", "build: {additional_contexts: [app=service:app]}"))
