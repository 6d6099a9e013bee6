"""Collects the wheels of gpufleet's dependencies, to install them on a host."""

import email
import functools
import sysconfig
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

from gpufleet_rpc.errors import FailedPreconditionError
from gpufleet_ssh.builds import SHIM_DEPENDENCIES, project_name


@functools.cache
def dependencies(folder: Path, architecture: str) -> list[Path]:
    """Those that the shim may need there. The folder may serve other architectures and programs too."""
    fitting = [path for path in folder.glob("*.whl") if path.stem.endswith(("-any", f"_{architecture}"))]
    chosen, names = [], list(SHIM_DEPENDENCIES)
    for name in names:
        for path in fitting:
            if canonicalize_name(path.name.partition("-")[0]) == name:
                chosen.append(path)
                names += sorted(_requirements(path) - set(names))
    return chosen


def pip(folder: Path | None) -> Path | None:
    """For a host that has none: one from the folder, or else the one that came with this Python."""
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    places = filter(None, [folder, bundled, sysconfig.get_config_var("WHEEL_PKG_DIR")])
    return next((path for place in places for path in Path(place).glob("pip-*.whl")), None)


def _requirements(wheel: Path) -> set[str]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            name = min((name for name in archive.namelist() if name.endswith(".dist-info/METADATA")), key=len)
            required = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
        return {project_name(line) for line in required if "extra" not in line.partition(";")[2]}
    except (OSError, ValueError, zipfile.BadZipFile):
        raise FailedPreconditionError(f"{wheel} is not a readable wheel.") from None
