import subprocess
import sys

import pytest

from gpufleet.common.v1 import project_pb2
from gpufleet.common.v1.project_pb2 import Dependency
from gpufleet_rpc.errors import FailedPreconditionError
from tests.support.compose_files import STACKS, body, claims, variables


def test_the_smallest_file(folder):
    loaded = folder.load(files=[STACKS / "smallest/compose.yaml"])
    [service] = loaded.project.services
    assert (loaded.project.name, loaded.warnings) == ("smallest", [])
    assert (service.machines, service.replicas, claims(service)) == (["gpu-server"], [1], ["all"])
    assert body(service)["Cmd"] == ["tail", "-f", "/dev/null"]


def test_the_name_comes_from_the_flag_the_variable_the_file_or_the_folder(folder):
    variable = {"COMPOSE_PROJECT_NAME": "variable"}
    assert folder.load_service("").project.name == "stack"
    assert folder.load_service("", "name: My.${A:-File}").project.name == "myfile"
    assert folder.load(environment=variable).project.name == "variable"
    assert folder.load(environment=variable, project_name="flag").project.name == "flag"
    with pytest.raises(FailedPreconditionError, match="lower-case"):
        folder.load(project_name="Flag")


def test_which_files_are_read(folder):
    with pytest.raises(FailedPreconditionError, match=r"no compose\.yaml in this folder"):
        folder.load()
    main = folder.write("docker-compose.yml", "services: {a: {image: main}}")
    folder.write("docker-compose.override.yml", "services: {a: {image: override}}")
    folder.write("more.yaml", "services: {a: {image: b}}\n---\nservices: {a: {image: more}}")
    assert folder.load().project.services[0].image == "override"
    assert folder.load(files=[main]).project.services[0].image == "main"
    folder.write(".env", f"COMPOSE_FILE={main}:more.yaml")
    assert folder.load().project.services[0].image == "more"


def test_the_environment_beats_env_files_and_named_ones_replace_the_usual(folder):
    folder.write(".env", "A=dot\nB=dot\nC=dot")
    named = [folder.write("one", "A=one\nB=one"), folder.write("two", "B=two-$A")]
    keys = "environment: [A, B, C]"
    assert variables(folder.service(keys, environment={"A": "own"})) == {"A": "own", "B": "dot", "C": "dot"}
    assert variables(folder.service(keys, env_files=named)) == {"A": "one", "B": "two-one"}


def test_paths_start_at_the_first_file_and_relative_ones_are_listed(folder):
    first = folder.write("a/compose.yaml", "services: {a: {image: a, volumes: [/abs:/1, ~/home:/2]}}")
    second = folder.write(
        "b/more.yaml",
        """
        services: {a: {volumes: [../up:/3, "${PWD}/here:/4", backed:/5], secrets: [key]}}
        secrets: {key: {file: key.txt}}
        volumes: {backed: {driver_opts: {o: bind, type: none, device: ./disk}}}
        """,
    )
    project = folder.load(files=[first, second], environment={"HOME": "/h", "PWD": "/p"}).project
    host_config = body(project.services[0])["HostConfig"]
    binds = ["/abs:/1", "/h/home:/2", f"{folder.path}/up:/3", "/p/here:/4", "a_backed:/5"]
    assert host_config["Binds"] == [f"{each}:rw" for each in binds]
    assert host_config["Mounts"][0]["Source"] == f"{folder.path}/a/key.txt"
    assert body(project.volumes[0])["DriverOpts"]["device"] == f"{folder.path}/a/disk"
    assert project.services[0].relative_binds == ["~/home", "../up", "${PWD}/here:/4", "./disk", "key.txt"]


def test_profiles_choose_services_and_their_resources(folder):
    content = """
        services:
          a: {image: a, network_mode: host}
          b: {image: b, profiles: [tools], volumes: [old:/a, kept:/b]}
          c: {use_api_socket: true, profiles: [dev]}
        volumes: {old: {external: {name: legacy}}, kept: {external: true}}
        """
    project = folder.load(content).project
    assert (project.disabled_services, project.networks, project.volumes) == (["b", "c"], [], [])
    project = folder.load(profiles=["tools"], environment={"COMPOSE_PROFILES": "dev"}).project
    assert project.disabled_services == ["c"]
    assert [(each.name, each.external) for each in project.volumes] == [("legacy", True), ("kept", True)]
    assert "Did you mean `tools`?" in folder.load(profiles=["tool"]).warnings[0]
    with pytest.raises(FailedPreconditionError, match="`use_api_socket`"):
        folder.load(profiles=["*"])


def test_dependencies(folder):
    others = "  b: {image: a}\n  c: {image: a}\n  d: {image: a, profiles: [off]}"
    keys = "ipc: service:c\ndepends_on: {b: {condition: service_healthy, required: false}, d: {required: no}}"
    assert folder.service(keys, others).dependencies == [
        Dependency(service="b", condition=project_pb2.CONDITION_HEALTHY, optional=True),
        Dependency(service="c", condition=project_pb2.CONDITION_STARTED, restart=True),
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("user: ${WHO}", "WHO is not set"),
        ("environment: [PASSWORD=pa$word]", ": A `$` here starts a variable that is not set."),
        ("user: $who", "who is not set"),
        ("environment: [TAG=v$VERSION]", "VERSION is not set"),
        ("command: a && b", "it ends at `&`"),
        ("deploy: {mode: global}", "`mode` does nothing"),
        ("deploy: {placement: {constraints: [a]}}", "x-machines"),
        ("deploy: {restart_policy: {condition: any, max_attempts: 3}}", "needs `condition: on-failure`"),
        ("cpu_count: 2", "for Windows"),
        ("devices: [/dev/nvidiactl]", "names no GPU"),
        ("devices: [/dev/dri/card0]", "every GPU"),
        ("volumes: ['./a:/a:readonly']", "The options are ro, rw"),
        ("build: {sbom: true}", "`sbom` does nothing"),
        ("environment: {CUDA: 12.10}", "Put it in quotes"),
        ("environment: [NVIDIA_VISIBLE_DEVICES=all]", "NVIDIA_VISIBLE_DEVICES is left out"),
        ("environment: [NVIDIA_VISIBLE_DEVICES=1]\ngpus: all", "NVIDIA_VISIBLE_DEVICES is left out"),
        ("x-gpus: H100", "Did you mean `x-gpu`?"),
        ("deploy: {x-machines: [a]}", "does nothing here"),
        ("deploy: {resources: {reservations: {cpus: 1}}}", "Only Docker Swarm"),
        ("devices: [/dev/dri/renderD129:/dev/dri/renderD128]", "keeps its own path"),
        ("ports: [80]\nnetwork_mode: host", "`ports` does nothing"),
        ("volumes: ['./a:/a:nocopy']", "no volume options"),
    ],
)
def test_what_does_less_than_it_says_is_warned_of(folder, keys, words):
    [warning] = folder.load_service(keys).warnings
    assert warning.startswith("compose.yaml:4:")
    assert words in warning


@pytest.mark.parametrize(
    "keys",
    [
        "develop: {watch: [{action: rebuild, path: .}]}",
        "attach: false",
        "deploy: {placement: {}, update_config: {}, labels: [], resources: {limits: {}, reservations: {}}}",
        "post_start: []\nmodels: {}\nuse_api_socket: false\nblkio_config: {}\ncredential_spec: {}",
        "links: []\nlabel_file: []\nconfigs: []\nenv_file: /dev/null\nisolation: default",
    ],
)
def test_what_asks_for_nothing_changes_nothing(folder, keys):
    assert folder.load_service(keys, "include: []\nmodels: {}") == folder.load_service("")


def test_composes_own_labels_are_left_out(folder):
    assert body(folder.service("labels: [com.docker.compose.project=other, a=b]"))["Labels"] == {"a": "b"}


def test_a_tab_is_a_space_except_in_indentation(folder):
    service = folder.service("tty:\ttrue\t# yes\nenvironment:\t\n  - A=1\t2\t\n  - 'B=\t'\t")
    assert (body(service)["Tty"], variables(service)) == (True, {"A": "1\t2", "B": "\t"})
    with pytest.raises(FailedPreconditionError, match=r"compose.yaml:2:1: .*not tabs"):
        folder.load("services:\n\ta: {image: a}")


def test_secrets_and_configs_with_content_travel_in_the_request(folder):
    keys = """
secrets: [token, {source: token, target: again, uid: "7", gid: "8", mode: 0400}, empty]
configs: [settings, {source: settings, target: /etc/a.ini, mode: "0640"}]"""
    rest = "secrets: {token: {environment: TOKEN}, empty: {environment: EMPTY}}\n"
    rest += "configs: {settings: {content: 'é $$A ${TOKEN}'}}"
    service = folder.service(keys, rest, environment={"TOKEN": "t", "EMPTY": ""})
    assert [(f.target, f.content.decode(), f.uid, f.gid, f.mode) for f in service.inline_files] == [
        ("/etc/a.ini", "é $A t", 0, 0, 0o640),
        ("/run/secrets/again", "t", 7, 8, 0o400),
        ("/run/secrets/token", "t", 0, 0, 0o444),
        ("/settings", "é $A t", 0, 0, 0o444),
    ]
    assert "Mounts" not in body(service)["HostConfig"]


def test_links_and_borrowed_volumes_are_dependencies(folder):
    keys = "links: ['b:db']\nexternal_links: [cache]\nvolumes_from: ['c:ro', 'container:old']"
    service = folder.service(keys, "  b: {image: a}\n  c: {image: a}", scale={"b": 2})
    assert [(each.service, each.restart) for each in service.dependencies] == [("b", True), ("c", False)]
    assert body(service)["HostConfig"]["VolumesFrom"] == ["service:c:ro", "old"]
    links = body(service)["NetworkingConfig"]["EndpointsConfig"]["stack_default"]["Links"]
    assert {"stack-b-1:db", "stack-b-2:db", "cache:cache"} <= set(links)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(folder, encoding):
    folder.service("environment: [A, B]")
    for name, text in {
        ".env": "A=é\nB='b'\n",
        "compose.yaml": (folder.path / "compose.yaml").read_text(),
    }.items():
        (folder.path / name).write_text(text, encoding, newline="\r\n")
    assert variables(folder.load().project.services[0]) == {"A": "é", "B": "b"}


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("credentials", "grpc ruamel.yaml gpufleet_compose.loading"), ("loading", "grpc")],
)
def test_imports_stay_light(module, unwanted):
    script = f"import sys, gpufleet_compose.{module}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not set(imported.stdout.split()) & set(unwanted.split())
