"""Interpolation, merging and short forms, against `docker-compose config`."""

import random
import re
import shutil

import pytest
from google.protobuf.json_format import MessageToDict

from gpufleet_rpc.errors import FailedPreconditionError
from tests.support.compose_files import STACK_NAMES, STACKS, body, real_compose, real_services, variables

ENVIRONMENT = {"SET": "value", "EMPTY": "", "DOLLAR": "a$b ${SET}", "HOME": "/home/someone"}


def assert_reads_as_resolved(folder, form="yaml"):
    """Compose prints one file with no variable, merge or short form left. It must mean the same."""
    environment = ENVIRONMENT | {"COMPOSE_PROFILES": "*"}
    output = real_compose(folder.path, "config", "--format", form, environment=environment)
    resolved = folder.write(f"resolved.{form}", output)
    projects = [folder.load(files=files, environment=environment).project for files in ([], [resolved])]
    for project in projects:
        for members in (project.services, project.networks, project.volumes):
            members.sort(key=lambda each: each.name)
        for service in project.services:
            service.ClearField("relative_binds")
        for network in project.networks:
            # Compose's JSON gives each an empty one.
            network.engine_config.get_or_create_struct("IPAM")
    for ours, real in zip(projects[0].services, projects[1].services, strict=True):
        if form == "json" and has_extensions(folder):
            take_out_extensions(ours)
            take_out_extensions(real)
        assert MessageToDict(ours) == MessageToDict(real), ours.name
    assert MessageToDict(projects[0]) == MessageToDict(projects[1])


def has_extensions(folder):
    return any(re.search("x-(gpu|machines)", path.read_text()) for path in folder.path.rglob("*.y*ml"))


def take_out_extensions(service):
    """Compose's JSON has no `x-` keys of a service."""
    for field in ("gpus", "machines", "watch_only"):
        service.ClearField(field)


@pytest.mark.parametrize("form", ["yaml", "json"])
@pytest.mark.parametrize("name", STACK_NAMES)
def test_a_stack_means_what_compose_resolves_it_to(folder, name, form):
    shutil.copytree(STACKS / name, folder.path, dirs_exist_ok=True)
    assert_reads_as_resolved(folder, form)


# Each key's spellings. Every one is laid over every one.
SPELLINGS = {
    "command": ["a b", "[c]", "null", "[]"],
    "environment": ["[A=1, B=2, SET]", "{A: 3, C: 4}", "{A: null, SET: x}", "!override {D: 5}", "!reset {}"],
    "labels": ["[a=1, b]", "{a: 2, c: 3}", "{c: !reset null, d: 4}"],
    "ports": ["[80:80, 81]", "[80:80, 8080:80]", "[{target: 80, published: '80'}]", "!override [9]"],
    "volumes": ["[./a:/a, ./b:/b]", "['/c:/a:ro']", "[{type: tmpfs, target: /b}]", "!reset []"],
    "devices": ["[/dev/null:/dev/a]", "['/dev/zero:/dev/a:r', /dev/full]"],
    "dns": ["192.0.2.1", "[192.0.2.1, 192.0.2.2]"],
    "tmpfs": ["/a", "[/a, /b:size=1m]"],
    "extra_hosts": ["[a=192.0.2.1]", "{a: 192.0.2.2}", "['b:192.0.2.3']"],
    "healthcheck": ["{test: [CMD, a], retries: 1}", "{test: [CMD, b], timeout: 1s}", "{disable: true}"],
    "logging": ["{driver: local, options: {a: b}}", "{driver: syslog}", "{options: {c: d}}"],
    "ulimits": ["{nofile: 1, core: 2}", "{nofile: {soft: 3, hard: 4}}"],
    "depends_on": ["[base]", "{base: {condition: service_healthy, restart: true, required: false}}"],
    "networks": ["[front]", "{front: {aliases: [a]}, default: null}", "{front: {aliases: [b]}}"],
    "build": ["./a", "{args: [A=1, SET], target: t}", "{context: b, args: {A: null, B: 2}}", "!reset null"],
    "links": ["[base]", "['base:other']"],
    "volumes_from": ["[base]", "['container:old:ro']"],
    "deploy": ["{replicas: 2}", "{resources: {limits: {cpus: '2'}}}", "{resources: {limits: {memory: 1g}}}"],
}


def test_files_merge_as_under_compose(folder):
    first = "networks: {front: }\nservices:\n  base: {image: a}\n"
    second = "services:\n"
    pairs = [(key, one, other) for key, each in SPELLINGS.items() for one in each for other in each]
    for number, (key, one, other) in enumerate(pairs):
        first += f"  {key}-{number}: {{image: a, {key}: {one} }}\n"
        second += f"  {key}-{number}: {{{key}: {other} }}\n"
    folder.write("compose.yaml", first)
    folder.write("compose.override.yaml", second)
    assert_reads_as_resolved(folder)


def test_includes_are_resolved_as_under_compose(folder):
    folder.write(
        "compose.yaml",
        """
        include:
          - one/compose.yaml
          - {path: [two/main.yaml, more/over.yaml], env_file: [two.env]}
          - {path: three/compose.yaml, project_directory: elsewhere}
        services:
          one: {environment: [WHO=parent], ports: !reset [], build: {target: last}}
          heir: {extends: one, depends_on: [deep]}
        """,
    )
    shown = "environment: [WHO=$WHO, SET, OWN=$OWN], volumes: [./data:/data]"
    for name, content in {
        "one/compose.yaml": "name: other\ninclude: [../shared/deep.yaml]\n"
        f"services: {{one: {{build: {{}}, ports: [80], env_file: vars.env, {shown}}}}}",
        "one/.env": "WHO=one\nOWN=one\nSET=lost",
        "one/vars.env": "FROM_FILE=$OWN",
        "shared/deep.yaml": f"services: {{deep: {{image: a, secrets: [s], {shown}}}}}\n"
        "secrets: {s: {file: s.txt}}",
        "two/main.yaml": f"services: {{two: {{extends: {{file: ../base/b.yaml, service: b}}, {shown}}}}}",
        "two/.env": "OWN=unread",
        "two.env": "WHO=two",
        "more/over.yaml": "services: {two: {volumes: [./over:/over]}, one: {environment: [OWN=2, NEW=2]}}",
        "base/b.yaml": "services: {b: {build: ., user: $WHO, label_file: b.labels}}",
        "base/b.labels": "a=1\nb=${a}2",
        "three/compose.yaml": f"include: [../shared/deep.yaml]\nservices: {{three: {{build: ., {shown}}}}}",
        "elsewhere/.env": "WHO=three",
    }.items():
        folder.write(name, content)
    assert_reads_as_resolved(folder)


@pytest.mark.parametrize("profiles", [None, "", "full", "other", "other,"])
def test_the_empty_profile_is_chosen_as_under_compose(folder, profiles):
    environment = {} if profiles is None else {"COMPOSE_PROFILES": profiles}
    content = "services: {a: {image: a}, b: {image: a, profiles: ['', full]}}"
    ours = folder.load(content, environment=environment).project.services
    assert {service.name for service in ours} == set(real_services(folder.path, environment))


def template(dice, depth=0):
    def piece():
        name = dice.choice(["SET", "EMPTY", "UNSET", "DOLLAR"])
        if depth < 3 and dice.random() < 0.4:
            return f"${{{name}{dice.choice([':-', '-', ':+', '+'])}{template(dice, depth + 1)}}}"
        return dice.choice([f"${name} ", f"${{{name}}}", "$$", "$$SET", "$ ", "$1", "x", ":", "é", "{a}"])

    return "".join(piece() for _ in range(dice.randrange(4)))


def assert_same_variables(folder):
    [service] = folder.load(environment=ENVIRONMENT).project.services
    assert variables(service) == real_services(folder.path, ENVIRONMENT)["app"]["environment"]


def test_variables_are_substituted_as_under_compose(folder):
    dice = random.Random(1)
    environment = {f"V{number}": template(dice) for number in range(500)}
    folder.write("compose.yaml", {"services": {"app": {"image": "a", "environment": environment}}})
    assert_same_variables(folder)


def test_scalars_are_read_as_under_compose(folder):
    scalars = "1.10 0755 0o755 089 0x1F 0b11 1_000 _1 +1 -0 1. .5 1e3 1e21 123456.7 1234567.8 0.0001 0.00001"
    scalars += " True no on 22:22 1.2.3 18446744073709551615 18446744073709551616 -0.0 1e999 0x"
    folder.load_service("environment:\n" + "".join(f"  V{n}: {s}\n" for n, s in enumerate(scalars.split())))
    assert_same_variables(folder)


def test_env_files_are_read_as_under_compose(folder):
    dice = random.Random(2)
    pieces = [
        "a",
        " ",
        "#",
        " #",
        "=",
        "$SET ",
        "${V0}",
        "${OWN}",
        "$$",
        r"\n",
        r"\t",
        r"\\",
        r"\'",
        r"\"",
        "é",
    ]
    lines = []
    for number in range(300):
        quote = dice.choice(["", "'", '"'])
        value = "".join(dice.choices(pieces + ["\n"] * bool(quote), k=dice.randrange(5)))
        start, equals = dice.choice(["", "  ", "export ", "# a\n\n"]), dice.choice(["=", " = ", ": "])
        lines.append(f"{start}V{number}{equals}{quote}{value}{quote}{dice.choice(['', ' ', ' # b'])}")
    folder.write("one.env", "\n".join([*lines, "SET", "UNSET", "OWN=file", "EMPTY=file", "LAST=$EMPTY", ""]))
    folder.write("two.env", "V1=again\nSEEN=${V2}\n")
    folder.load_service("env_file: [one.env, two.env]\nenvironment: [OWN=own]")
    assert_same_variables(folder)


def test_commands_are_split_as_under_compose(folder):
    dice = random.Random(3)
    pieces = [
        "a",
        "-b=1",
        " ",
        " ",
        "\t",
        "\n",
        "'",
        '"',
        "''",
        '""',
        "\\",
        "\\ ",
        "n",
        "#",
        "'a;b'",
        '"(|)"',
        "&&",
        " 2>",
        ";",
    ]
    commands = {}
    while len(commands) < 150:
        command = "".join(dice.choices(pieces, k=dice.randrange(1, 9)))
        try:
            loaded = folder.load({"services": {"app": {"image": "a", "command": command}}})
        except FailedPreconditionError:
            continue
        commands[command] = body(loaded.project.services[0])["Cmd"]
    services = {f"s{number}": {"image": "a", "command": each} for number, each in enumerate(commands)}
    folder.write("compose.yaml", {"services": services})
    real = real_services(folder.path)
    assert commands == {each["command"]: real[name]["command"] for name, each in services.items()}
