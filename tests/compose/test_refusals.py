import copy
import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet_compose import builds, services
from gpufleet_documents import load
from gpufleet_rpc.errors import FailedPreconditionError
from tests.support.compose_files import STACKS
from tests.support.needs import PROJECT

SECRET = "hunter2"


def refusal(attempt, *arguments, **options):
    with pytest.raises(FailedPreconditionError) as caught:
        attempt(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("build: {ssh: [default]}", "`ssh` is not supported. The image is built on a host"),
        ("build: {dockerfile: a, dockerfile_inline: b}", "Keep one"),
        ("build: {contxt: .}", "Did you mean `context`?"),
        ("build: {additional_contexts: [a=service:b]}", "a service that the project does not have"),
        ("build: {additional_contexts: {a: 'oci-layout://b'}}", "docker-image://"),
        ("build: {platforms: [linux/arm64]}\nplatform: linux/amd64", "lacks the service's `platform`"),
        ("build: {secrets: [key]}", "top-level `secrets`"),
        ("links: [db]", "a service that the project does not have"),
        ("links: ['a:b:c']", "NAME or NAME:ALIAS"),
        ("volumes_from: ['app:z']", ":ro or :rw"),
        ("label_file: absent", "no readable file 'absent'"),
        ("post_start: [{command: a}]", "`post_start` is not supported. Do it in the entrypoint"),
        ("mac_address: 1", "an address such as"),
        ("enviroment: []", "Did you mean `environment`?"),
        ("deploy: {mode: globl}", "Did you mean `global`?"),
        ("deploy: {replicas: 1001}", "from 0 to 1,000"),
        ("scale: 2\ndeploy: {replicas: 3}", "`scale` differs from its twin"),
        ("cpus: 2\ndeploy: {resources: {limits: {cpus: 3}}}", "`cpus` differs from its twin"),
        ("container_name: a\nscale: 2", "cannot share"),
        ("depends_on: [ap]", "Did you mean `app`?"),
        ("network_mode: service:other", "a service that the project does not have"),
        ("network_mode: host\nnetworks: [default]", "cannot go with `networks`"),
        ("networks: [back]", "top-level `networks`"),
        ("volumes: [data:/data]", "top-level `volumes`"),
        ("volumes: ['./a:b']", "absolute path"),
        ("volumes: ['./a::ro']", "no part empty"),
        ("volumes: ['C:\\models:/models']", "Windows"),
        ("volumes: [{type: image, target: /a, image: {subpath: b}}]", "`image` is not supported"),
        ("volumes: [{type: bind, target: /a}]", "needs `source`"),
        ("secrets: [key]", "top-level `secrets`"),
        ("ports: ['70000']", "from 1 to 65535"),
        ("ports: ['1-3:1-2']", "same length"),
        ("ports: ['localhost:1:1']", "IP address"),
        ("ports: ['1-65535']", "more than 10,000 ports"),
        ("command: a (b)", "sh -c"),
        ("command: a 'b", "inside quotes"),
        ("shm_size: lots", "a size such as"),
        ("stop_grace_period: 30", "a duration such as"),
        ("restart: sometimes", "unless-stopped"),
        ("healthcheck: {test: [curl, a]}", "CMD"),
        ("labels: [gpufleet.project=a]", "reserved"),
        ("pull_policy: hourly", "always, never"),
        ("env_file: absent.env", "no readable file 'absent.env'"),
        ("env_file: /dev/zero", "no readable file"),
        ("env_file: " + "a" * 5000, "no readable file"),
        ("extends: app", "extends itself"),
        ("user: ${A:?ask an admin}", "The variable A needs a value (ask an admin)"),
        ("user: ${A/b/c}", "`$$` for a plain `$`"),
        ("user: ${A:-b", "not valid"),
        ('user: "\\0"', "zero byte"),
        ("user: " + "${A:-" * 22 + "}" * 22, "nested more than 20"),
        ("x-deep: " + "[" * 200 + "]" * 200, "nested more than 100"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_refused_at_its_place(folder, keys, words):
    message = refusal(folder.service, keys)
    assert message.startswith("compose.yaml:4:")
    assert words in message


def service(name, **keys):
    return {name: {"image": "a", **keys}}


def with_config(reference=None, **keys):
    configs = [{"source": "c"} | (reference or {})]
    return {"services": service("a", configs=configs, **keys), "configs": {"c": {"content": "text"}}}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ("services: {}", "from 1 to 200 services"),
        ("services: [a]", "must be a map"),
        ("services: {a: {}}", "needs `image`"),
        ("services: {'a b': {image: a}}", "is no name"),
        ("include: [a.yaml]", "no readable file 'a.yaml'"),
        ({"name": "!", "services": service("a")}, "needs a `name`"),
        ({"services": service("a", depends_on=["b"]) | service("b", pid="service:a")}, "a -> b -> a"),
        ({"services": service("a", depends_on=["b"]) | service("b", profiles=["p"])}, "not chosen"),
        ({"services": service("a", profiles=["p"])}, "--profile"),
        ({"services": service("a", container_name="c") | service("b", container_name="c")}, "Change one"),
        ({"services": service("a", secrets=["s"]), "secrets": {"s": {"environment": "A"}}}, "'A' is not set"),
        ({"services": service("a", secrets=["s"]), "secrets": {"s": {"external": True}}}, "Docker Swarm"),
        ({"services": service("a", secrets=["s"]), "secrets": {"s": {}}}, "exactly one of file, environment"),
        (with_config(read_only=True), "`read_only` service"),
        (with_config({"mode": "rw"}), "permission bits"),
        (with_config({"uid": "root"}), "whole number"),
        (with_config({"target": "/"}), "the path of a file"),
        ({"services": service("a"), "volumes": {"v": {"external": True, "driver": "b"}}}, "no `driver`"),
        ({"services": {f"s{n}": {"image": "a"} for n in range(201)}}, "200 services"),
        ({"services": {f"s{n}": {"image": "a", "scale": 1000} for n in range(3)}}, "2,000 containers"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_project_is_refused(folder, content, words):
    assert words in refusal(folder.load, content)


def test_what_would_grow_without_bound_is_refused(folder):
    levels = "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
    assert "aliases expand" in refusal(folder.load, f"x-0: &a0 a\n{levels}")
    assert "expands to more" in refusal(folder.load, f"x-0: &a {'a' * 10_000}\nx-1: [{'*a, ' * 500}]")
    assert "too large" in refusal(folder.load, "#" * 300_000)
    heirs = {f"s{n}": {"extends": "a"} for n in range(150)}
    assert "expands to more" in refusal(folder.load, {"services": service("a", user="a" * 50_000) | heirs})
    folder.write(".env", "A=aa\n" + "A=$A$A\n" * 60)
    assert refusal(folder.service, "").startswith(".env:")


def paths_in(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths_in(child, (*path, key))


def replaced(document, path, value):
    holder = changed = copy.deepcopy([document])
    for key in (0, *path)[:-1]:
        holder = holder[key]
    holder[(0, *path)[-1]] = value
    return changed[0]


SELF_CONTAINED = [
    "comfyui",
    "dcgm",
    "embeddings",
    "frigate",
    "localai",
    "rag",
    "sglang",
    "tgi",
    "triton",
    "kohya",
]
# Maps whose keys are the user's own.
OPEN = {
    "environment",
    "labels",
    "options",
    "driver_opts",
    "services",
    "depends_on",
    "args",
    "additional_contexts",
}
UNREAD = {"develop", "placement"}


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_an_unknown_key_is_refused_by_name_at_every_depth(folder, name):
    document = load(next((STACKS / name).glob("*compose.y*ml")))
    for path, value in paths_in(document):
        is_section = len(path) == 1
        if (
            isinstance(value, dict)
            and not is_section
            and not OPEN & set(path[-1:])
            and not UNREAD & set(path)
        ):
            changed = replaced(document, path, value | {"surprise": {"a": 1}})
            assert "'surprise'" in refusal(folder.load, changed), path


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_no_value_crashes_it_and_no_variable_reaches_a_message(folder, name):
    document = load(next((STACKS / name).glob("*compose.y*ml")))
    dice = random.Random(name)
    odd = [None, True, -1, 1e300, "", ":", [], {}, [None], [[]], [{}], {"a": None}, {"a": []}]
    secret = ["$A", "${A}:$A", ["$A"], ["/$A:/a:$A"], ["$A=$A"], "service:$A", ["seccomp=$A"], "$A:,"]
    for path, _ in list(paths_in(document))[1:]:
        for value in (dice.choice(odd), dice.choice(secret)):
            try:
                said = folder.load(replaced(document, path, value), environment={"A": SECRET}).warnings
            except FailedPreconditionError as error:
                said = [str(error)]
            assert all(each.startswith("compose.yaml:") and SECRET not in each for each in said), said


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".env", f"A='{SECRET}"),
        (".env", f"A {SECRET}"),
        (".env", f"A={SECRET}${{"),
        (".env", f"A=${{B?{SECRET}"),
        ("compose.yaml", f"A={SECRET}"),
        ("compose.yaml", f"services: {{a: {{image: a, environment: A={SECRET}}}}}"),
        ("compose.yaml", f"services: {{a: {{image: a, environment: [={SECRET}]}}}}"),
        ("compose.yaml", f"services: {{a: {{image: a, environment: [A: {SECRET}]}}}}"),
    ],
)
def test_a_broken_assignment_is_not_quoted(folder, name, content):
    folder.service("")
    folder.write(name, content)
    message = refusal(folder.load)
    assert message.startswith(f"{name}:1:")
    assert SECRET not in message


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.sampled_from(sorted({*services.KEYS} - {"image"})),
    st.text("01a-:/.,=${}[]'\" \\\nm", max_size=12),
    st.booleans(),
)
def test_any_text_is_read_or_refused_with_a_place(folder, key, text, as_list):
    try:
        assert folder.service(f"{key}: {json.dumps([text] if as_list else text)}").name == "app"
    except FailedPreconditionError as error:
        assert str(error).startswith("compose.yaml:")


def test_the_manual_names_every_key():
    manual = (PROJECT / "docs/compose.md").read_text()
    assert [
        key
        for key in (*services.KEYS, *services.REFUSED, *builds.KEYS, *builds.REFUSED)
        if f"`{key}`" not in manual
    ] == []


def test_a_project_that_a_server_would_not_take(folder):
    large = {"image": "a", "environment": {"A": "$A"}}
    document = {"services": {f"s{number}": large for number in range(11)}}
    assert "1,000,000 bytes" in refusal(lambda: folder.load(document, environment={"A": "a" * 100_000}))
