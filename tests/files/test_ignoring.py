"""Ignore files, compared with Git's and Docker's own reading of them."""

import io
import os
import random
import subprocess
import tarfile

import pytest

from gpufleet_files import scanning
from gpufleet_files.dockerignore import DockerIgnore
from gpufleet_files.gitignore import GitIgnore
from gpufleet_rpc.errors import InvalidArgumentError
from tests.support import needs
from tests.support.docker import NEWER, private_engine
from tests.support.folders import Link, make

ROUNDS = int(os.environ.get("GPUFLEET_TEST_SEEDS", "1"))
NAMES = ["a.log", "b.py", "c", "é", "x y", "[z]", "#n"]
TREE = {f"{folder}{name}": "" for folder in ("", "a/", "a/b/", "b/", "b/a/b/") for name in NAMES}
PARTS = [
    "a",
    "b",
    "c",
    "*",
    "**",
    "*.log",
    "?",
    "b*",
    "[ab]",
    "[^a]",
    "[a-c]*",
    r"\[z\]",
    "é",
    "x y",
    "**.py",
]
GIT_PARTS = [*PARTS, "[!a]", "[[:alpha:]]", "[", "??", r"\#n", "***", "[]a]", "[c-a]", "\\"]


def patterns(chance, parts, most):
    def pattern():
        glob = "/".join(chance.choices(parts, k=chance.choice([1, 1, 1, 2, 2, 3])))
        return (
            chance.choice(["", "", "", "/", "!", "!", "!/", "#"])
            + glob
            + chance.choice(["", "", "", "/", " "])
        )

    return "".join(f"{pattern()}\n" for _ in range(chance.randint(1, most)))


def kept(folder, rules, folders=False):
    entries = scanning.listing(folder, rules)
    return sorted(os.fsdecode(entry.path) for entry in entries[1:] if folders or not entry.is_folder)


def git(folder, *arguments):
    environment = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = [needs.program("git"), "-C", folder, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, check=True).stdout


def test_git_leaves_out_the_same(tmp_path):
    git(make(tmp_path, TREE | {"link": Link("a")}), "init", "--template=")
    chance = random.Random(15)
    for _ in range(75 * ROUNDS):
        files = (".gitignore", "a/.gitignore", "b/a/.gitignore", ".git/info/exclude")
        make(tmp_path, written := {name: patterns(chance, GIT_PARTS, 3) for name in files})
        for folder in (tmp_path, tmp_path / "a"):
            listed = git(folder, "ls-files", "-z", "--others", "--exclude-standard")
            expected = sorted(os.fsdecode(listed).split("\0")[:-1])
            if expected or folder == tmp_path:
                assert kept(folder, GitIgnore.of(folder)) == expected, (folder, written)


def test_a_gitignore_counts_without_a_repository_and_one_above_does_not(tmp_path):
    make(tmp_path, {".gitignore": "*.py", "work/.gitignore": "*.log", "work/a.log": "", "work/b.py": ""})
    assert kept(tmp_path / "work", GitIgnore.of(tmp_path / "work")) == [".gitignore", "b.py"]


def test_an_ignored_folder_is_sent_if_it_is_the_one_asked_for(tmp_path):
    make(tmp_path, {".git": None, ".gitignore": "*\n", "out/run/result": ""})
    assert kept(tmp_path / "out/run", GitIgnore.of(tmp_path / "out/run")) == ["result"]


def test_a_second_working_tree_has_its_repositorys_excludes(tmp_path):
    make(tmp_path / "main/.git", {"info/exclude": "secret", "worktrees/w/commondir": "../..\n"})
    make(tmp_path / "w", {".git": f"gitdir: {tmp_path}/main/.git/worktrees/w\n", "secret": "", "code": ""})
    assert kept(tmp_path / "w", GitIgnore.of(tmp_path / "w")) == ["code"]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
@pytest.mark.parametrize(("name", "rules"), [(".gitignore", GitIgnore), (".dockerignore", DockerIgnore)])
def test_a_file_saved_elsewhere_means_the_same(tmp_path, encoding, end, name, rules):
    make(tmp_path, {name: f"é{end}data/{end}".encode(encoding), "é": "", "data/x": "", "code": ""})
    assert kept(tmp_path, rules.of(str(tmp_path))) == [name, "code"]


def test_docker_leaves_out_the_same(tmp_path):
    context = make(tmp_path / "context", TREE | {"empty": None})
    (dockerfile := tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    chance = random.Random(15)
    usual = ["*\n!a/b\n!*.py\n", "a\n!a/b/c\n**/*.log\n", " ./b/../a/ \n! a/**/c\n", "**\n!**/*.py\nb/a\n"]
    with private_engine(kind="docker-26") as engine:
        buildx = next(NEWER.glob("usr/libexec/docker/*/docker-buildx"))
        for text in [*usual, *(patterns(chance, PARTS, 5) for _ in range(4 * ROUNDS))]:
            (context / ".dockerignore").write_text(text)
            command = [buildx, "build", "--file", dockerfile, "--output", "type=tar,dest=-", context]
            built = subprocess.run(command, env=engine.environment, capture_output=True)
            assert built.returncode == 0, built.stderr
            with tarfile.open(fileobj=io.BytesIO(built.stdout)) as archive:
                assert kept(context, DockerIgnore.of(str(context)), True) == sorted(archive.getnames()), text


def test_a_dockerfiles_own_ignore_file_takes_the_place_of_the_contexts(tmp_path):
    make(tmp_path, {".dockerignore": "a\n.*", "d/gpu.dockerignore": "b\nd\n.*", "a": "", "b": ""})
    assert kept(tmp_path, DockerIgnore.of(str(tmp_path), "d/gpu")) == ["a"]


@pytest.mark.parametrize("line", ["!", "[a", "a\\"])
def test_a_malformed_docker_pattern_is_named(tmp_path, line):
    with pytest.raises(InvalidArgumentError, match=r"\.dockerignore', .* is no pattern"):
        DockerIgnore.of(str(make(tmp_path, {".dockerignore": line})))


def test_no_pattern_crashes(tmp_path):
    chance = random.Random(15)
    make(tmp_path, {"a/b": ""})
    for _ in range(1500):
        text = bytes(chance.choices(b"ab/*?[]^!-\\:. \n\xff&|~", k=chance.randint(1, 10)))
        make(tmp_path, {".gitignore": text, ".dockerignore": text})
        assert set(kept(tmp_path, GitIgnore.of(tmp_path))) <= {"a/b", ".gitignore", ".dockerignore"}
        try:
            kept(tmp_path, DockerIgnore.of(str(tmp_path)))
        except InvalidArgumentError as error:
            assert "is no pattern" in str(error)
