"""What can be told of the image without a registry to fetch its base from."""

import shutil
import subprocess
import sys
import zipfile

from tests.support.deployments import instructions
from tests.support.needs import PROJECT


def wheel_of(source, folder):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return set(wheel.namelist())


def test_the_build_context_holds_all_that_the_build_needs(tmp_path):
    context = tmp_path / "context"
    rules = [line for line in (PROJECT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    context.mkdir()
    for name in (rule[1:] for rule in rules if rule[0] == "!"):
        if (PROJECT / name).is_dir():
            shutil.copytree(PROJECT / name, context / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(PROJECT / name, context)
    assert wheel_of(context, tmp_path / "of-context") == wheel_of(PROJECT, tmp_path / "of-project")
    copied = [line[-2] for line in instructions("COPY") if "--from=build" not in line]
    constraints = [
        line[line.index("--constraint") + 1] for line in instructions("RUN") if "install" in line[1:]
    ]
    assert [(context / name).exists() for name in (*copied, *constraints)] == [True] * 3


def test_the_image_runs_as_the_user_that_owns_its_state_folder():
    [[user]] = instructions("USER")
    [making] = (line for line in instructions("RUN") if line[0] == "install")
    assert user == f"{making[making.index('--owner') + 1]}:{making[making.index('--group') + 1]}"
    assert int(user.partition(":")[0]) > 0
    assert f"GPUFLEET_STATE_DIR={making[-1]}" in instructions("ENV")[0]
