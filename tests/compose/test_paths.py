"""Which paths are the caller's, and what they are called."""

import pytest

from tests.support.compose_files import body, real_compose

HOME = "/home/someone"


@pytest.fixture
def load(folder):
    def portable(keys, rest="", **variables):
        environment = {"HOME": HOME, "PWD": str(folder.path)} | variables
        return folder.load_service(keys, rest, environment=environment, portable=True)

    return portable


@pytest.mark.parametrize("form", ["'{}:/a'", "{{type: bind, source: '{}', target: /a}}"])
@pytest.mark.parametrize(
    ("written", "name"),
    [
        (".", "."),
        ("./cache/", "./cache"),
        (".cache", "./.cache"),
        ("./a/../../data", "../data"),
        ("..", ".."),
        ("~", "~"),
        ("~/weights", "~/weights"),
        ("$HOME", "~"),
        ("${HOME}/weights", "~/weights"),
        ("${HF_HOME:-$HOME/.cache}", "~/.cache"),
        ("${HF_HOME:-${OTHER:-~/.cache}}/hub", "~/.cache/hub"),
        ("${MODELS}/llama", "~/models/llama"),
        ("${PWD}/here", "./here"),
        ("${WORK:-$PWD}", "."),
    ],
)
def test_a_path_of_this_machine_has_a_name_that_holds_wherever_the_folder_is(
    folder, load, form, written, name
):
    folder.write(".env", "MODELS=$HOME/models")
    loaded = load(f"volumes: [{form.format(written)}]")
    [service] = loaded.project.services
    [bind] = service.local_binds
    assert (bind.name, service.relative_binds, loaded.warnings) == (name, [], [])
    assert bind.source == str((folder.path / name.replace("~", HOME)).resolve())
    assert body(service)["HostConfig"]["Binds"] == [f"{bind.source}:/a:rw"]


@pytest.mark.parametrize(
    ("written", "warns"),
    [("/srv/data", False), (f"{HOME}/data", False), ("${DATA:-$HOME/data}", False), ("$CACHE", True)],
)
def test_another_absolute_path_is_the_hosts(load, written, warns):
    loaded = load(f"volumes: ['{written}:/a']", DATA="/srv/data", CACHE=f"{HOME}/.cache")
    assert not loaded.project.services[0].local_binds
    assert ["start it with `~/`" in warning for warning in loaded.warnings] == [True] * warns


def test_files_of_secrets_and_configs_are_sent_too_and_one_path_has_one_name(folder, load):
    folder.write("key.txt", "key")
    keys = "secrets: [key]\nconfigs: [hosts]\nvolumes: ['./key.txt:/a', '~/stack/key.txt:/b']"
    rest = "secrets: {key: {file: key.txt}}\nconfigs: {hosts: {file: /etc/hosts}}"
    [service] = load(keys, rest, HOME=str(folder.path.parent)).project.services
    assert [bind.name for bind in service.local_binds] == ["./key.txt"]


def test_names_start_at_the_first_files_folder(folder):
    folder.write("part/part.yaml", "services: {b: {image: a, volumes: [./data:/a]}}")
    main = folder.write("main/compose.yaml", "include: [../part/part.yaml]")
    [service] = folder.load(files=[main], portable=True).project.services
    assert [bind.name for bind in service.local_binds] == ["../part/data"]


def test_composes_resolved_paths_are_the_hosts_and_it_says_so(folder, load):
    load("volumes: [./cache:/cache]")
    resolved = folder.write("resolved.yaml", real_compose(folder.path, "config"))
    loaded = folder.load(files=[resolved], portable=True)
    assert not loaded.project.services[0].local_binds
    assert "start it with `./`" in loaded.warnings[0]
    folder.write(resolved, real_compose(folder.path, "config", "--no-path-resolution"))
    assert folder.load(files=[resolved], portable=True).project.services[0].local_binds[0].name == "./cache"
