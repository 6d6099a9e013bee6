"""What lets many hosts have a shim at the cost of one install, and with no download."""

import importlib.metadata
import os
import re
import shutil
import zipfile

from gpufleet_ssh.builds import SHIM_DEPENDENCIES, project_name

BASE = ".local/share/gpufleet"


def pack_dependencies(folder):
    """Makes wheels again of the shim's dependencies, as they are installed here."""
    folder.mkdir()
    installed = {project_name(each.name): each for each in importlib.metadata.distributions()}
    names = list(SHIM_DEPENDENCIES)
    for name in names:
        package = installed[name]
        required = {project_name(each) for each in package.requires or [] if "extra" not in each}
        names += sorted(required & set(installed) - set(names))
        tag = re.search(r"Tag: (.*)", package.read_text("WHEEL"))[1].replace("py2-", "py3-")
        with zipfile.ZipFile(folder / f"{name.replace('-', '_')}-{package.version}-{tag}.whl", "w") as wheel:
            for file in package.files:
                if file.suffix != ".pyc" and file.parts[0] != "..":
                    wheel.write(file.locate(), str(file))
    return folder


def copy_builds(home, other_home):
    shutil.copytree(
        home / BASE / "builds", other_home / BASE / "builds", symlinks=True, copy_function=os.link
    )
