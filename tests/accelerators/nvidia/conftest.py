import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.hosts import detect


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    header = next(needs.TOOLS.glob("targets/*/include/nvml.h"), None) or needs.missing("nvml.h in .tools")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml_stand_in.c")
    for kind in ("FULL", "MINIMAL"):
        options = ["-shared", "-fPIC", f"-D{kind}", f"-I{header.parent}", "-o", folder / kind]
        subprocess.run([needs.program("gcc"), *options, source], check=True)
    return folder


@pytest.fixture
def install(tree, libraries, monkeypatch):
    """Gives the root a library that knows the same UUIDs as its nvidia-smi."""

    def install(kind="FULL", folder="usr/lib64", **settings):
        gpu, part = -1, 0
        for each in detect(tree).info.accelerators:
            gpu, part = (gpu, part + 1) if each.parent_id else (gpu + 1, 0)
            monkeypatch.setenv(f"NVML_UUID_{gpu}_{part}", each.id)
        for name, value in {"COUNT": gpu + 1, **settings}.items():
            monkeypatch.setenv(f"NVML_{name}", str(value))
        (tree.root / folder).mkdir(parents=True)
        shutil.copy(libraries / kind, tree.root / folder / "libnvidia-ml.so.1")

    return install
