"""A task's `files`, `repos` and `ports`."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet_cli.tasks import task_file
from gpufleet_files import job_paths
from gpufleet_rpc.errors import FailedPreconditionError

PROCESS = "commands: [true]\n"
CONTAINER = "image: busybox\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "repo/task").mkdir(parents=True)
    (tmp_path / "repo/task/a.py").touch()
    (tmp_path / "key").touch()

    def read(text):
        (path := tmp_path / "repo/task/t.yml").write_text(f"type: task\n{text}")
        return task_file.read(task_file.load(path))

    return read


@pytest.mark.parametrize(
    ("text", "expected", "directory"),
    [
        (f"{CONTAINER}files: [a.py, ~/key, '..:/src']", "repo/task/a.py=a.py key=~/key repo=/src", ""),
        (
            f"{CONTAINER}files: [{{local_path: a.py, path: b.py}}]\nrepos: [..]",
            "repo=. repo/task/a.py=b.py",
            "",
        ),
        (f"{CONTAINER}repos: [{{local_path: .., path: ~/r}}]\nsingle_branch: true", "repo=~/r", ""),
        (f"{PROCESS}repos: ['..:src']\nfiles: ['~/key:key']", "repo=src key=key", "."),
        (f"{PROCESS}files: [../../key, a.py]", "key=key repo/task/a.py=task/task/a.py", "task/task"),
        (f"{PROCESS}working_dir: w\nfiles: ['a.py:../b.py', .]", "repo/task/a.py=b.py repo/task=w", "w"),
    ],
)
def test_local_paths_start_from_the_files_folder(read, tmp_path, text, expected, directory):
    task = read(text)
    found = " ".join(f"{os.path.relpath(source, tmp_path)}={path}" for source, path in task.files)
    assert (found, task.spec.process.directory, task.warnings) == (expected, directory, [])


def test_ports_are_spelt_as_in_dstack_and_a_container_exposes_them(read):
    task = read(f'{CONTAINER}ports: [6006, 22:22, 8080:80, "*:81", {{container_port: 82}}]')
    assert list(map(str, task.ports)) == ["6006", "22", "8080:80", "0:81", "0:82"]
    exposed = task.spec.container.services[0].engine_config["ExposedPorts"]
    assert set(exposed) == {f"{port}/tcp" for port in (6006, 22, 80, 81, 82)}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("files: [missing]", r":3:9: There is no .*missing"),
        ("files: a.py", "must be a list"),
        ("files: ['a:b:c']", "such as ./data:/data"),
        ("files: [a.py: b.py]", "Unknown key"),
        ("files: [{path: b}]", "needs a `local_path`"),
        ("files: ['a.py:~bob/a']", "Another user's home"),
        ("files: ['a.py:/a.py']", "folder of its own"),
        ("files: [~/key]", "folder of its own"),
        ("files: [a.py]\nworking_dir: /srv", r":4:14: .*folder of its own"),
        ("repos: [a.py]", "is a folder"),
        ("repos: ['https://example.com/a/b']", "git clone"),
        ("repos: ['git@example.com:a/b.git']", "git clone"),
        ("repos: [{url: x}]", "git clone"),
        ("repos: [{local_path: ., branch: main}]", "`branch` is not supported"),
        ("ports: [0]", "from 1 to 65535"),
        ("ports: ['80:65536']", "from 1 to 65535"),
        ("ports: [80, 80:81]", "given twice"),
    ],
)
def test_what_cannot_be_done_is_refused_at_its_line(read, text, words):
    with pytest.raises(FailedPreconditionError, match=words):
        read(PROCESS + text)


WORDS = st.lists(st.sampled_from([*"./~:*@0\0", "..", "a.py", "80"]), max_size=5).map("".join)
ITEMS = WORDS | st.dictionaries(st.sampled_from(["local_path", "path", "container_port"]), WORDS | st.none())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["files", "repos", "ports"]), st.lists(ITEMS, max_size=2))
def test_any_value_is_refused_or_stays_in_a_plain_jobs_folder(read, key, items):
    try:
        task = read(f"{PROCESS}{key}: {json.dumps(items)}")
    except FailedPreconditionError:
        return
    if task.files:
        job_paths.check([(files.path, False) for files in task.files], task.spec.process.directory)
