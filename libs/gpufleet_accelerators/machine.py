"""Detection's only access to a host, which is what lets a host be captured and replayed."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpufleet_accelerators.children import Children, Output
from gpufleet_accelerators.files import MAX_FILE_BYTES, Files
from gpufleet_accelerators.settings import Settings
from gpufleet_accelerators.use import descriptors

WSL_FOLDER = "usr/lib/wsl/lib"
_SYSTEM_FOLDERS = ("usr/local/bin", "usr/bin", "bin", "usr/local/sbin", "usr/sbin", "sbin")
_SYSTEM_LIBRARIES = (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64")
_DRIVER_PREFIXES = ("usr/local/nvidia", "run/nvidia/driver/usr", "home/kubernetes/bin/nvidia")
_VENDOR_FOLDERS = (
    "opt/rocm/bin",
    "opt/aws/neuron/bin",
    "opt/bin",
    *(f"{prefix}/bin" for prefix in _DRIVER_PREFIXES),
    "run/current-system/sw/bin",
    "snap/bin",
)
_LIBRARY_FOLDERS = (
    f"usr/lib/{os.uname().machine}-linux-gnu",
    f"usr/lib/{os.uname().machine}-linux-gnu/nvidia",
    f"usr/lib/{os.uname().machine}-linux-gnu/nvidia/current",
    "usr/lib64",
    "usr/lib",
    f"lib/{os.uname().machine}-linux-gnu",
    "lib64",
    "usr/local/lib",
    "usr/local/nvidia/lib64",
    f"run/nvidia/driver/usr/lib/{os.uname().machine}-linux-gnu",
    "run/nvidia/driver/usr/lib64",
    "home/kubernetes/bin/nvidia/lib64",
    "run/opengl-driver/lib",
)
_KMSG_DEVICE = os.makedev(1, 11)
_KMSG_PREFIX = re.compile(r"^[0-9]+,[0-9]+,([0-9]{1,18}),[^;]*;")


class Machine(Files):
    """Reads a host's files, runs its tools and reads its kernel log, during one detection."""

    def __init__(self, settings: Settings, children: Children) -> None:
        super().__init__(settings.root)
        self.settings = settings
        self.deadline = time.monotonic() + settings.total_seconds
        self._children = children

    @property
    def is_wsl(self) -> bool:
        kernel = f"{self.read('proc/sys/kernel/osrelease')} {self.read('proc/version')}".lower()
        return "microsoft-standard" in kernel or "wsl2" in kernel or self.exists("dev/dxg")

    def architecture(self) -> str | None:
        # Kernels before 6.1 lack the file. A root that is in use shares this process's kernel.
        return self.read("proc/sys/kernel/arch") or os.uname().machine

    def disk_mib(self) -> int | None:
        folder = self.settings.state_dir.absolute()
        for path in (folder, *folder.parents):
            with contextlib.suppress(OSError):
                disk = os.statvfs(path)
                return disk.f_blocks * disk.f_frsize // 2**20 or None
        return None

    def has_tool(self, tool: str) -> bool:
        return self._find_tool(tool) is not None

    def run(self, tool: str, *arguments: str, user: str | None = None) -> Output | None:
        """Runs a tool under a deadline. None if the host does not have it."""
        path = self._find_tool(tool)
        return self._run(tool, [path], arguments, user) if path else None

    def find_library(self, library: str) -> str | None:
        """A shared library's path beneath the root."""
        paths = (f"{folder}/{library}" for folder in self._folders(_LIBRARY_FOLDERS, "LD_LIBRARY_PATH"))
        return next(filter(self.exists, paths), None)

    def library_versions(self, library: str) -> list[str]:
        """Those in the names of its files. The one that would be loaded is first, then the newest."""
        versioned = re.escape(library.partition(".so")[0]) + r"\.so\.([0-9]+\.[0-9.]+)"
        files = [name for folder in _LIBRARY_FOLDERS for name in reversed(self.names(folder, versioned))]
        if path := self.find_library(library):
            files.insert(0, self.resolve(path))
        return [match[1] for file in files if (match := re.search(f"{versioned}$", file))]

    def run_with_library(
        self, library: str, script: Path, user: str | None, *arguments: str
    ) -> Output | None:
        """Runs a Python script whose first argument is the library's path. None if there is no library."""
        path = self.find_library(library)
        if path is None:
            return None
        return self._run(library, [sys.executable, "-P", str(script), self.locate(path)], arguments, user)

    def openings(self, nodes: tuple[str, ...]) -> list[descriptors.Opening] | None:
        """Who has these device nodes open. None if that cannot be told."""
        return descriptors.scan(self.locate("proc"), nodes)

    def variable_of(self, pid: int, name: str) -> str | None:
        """Empty if the process lacks it, and None if that cannot be told. It is never part of a capture."""
        entries = (Files(self.settings.root).read(f"proc/{pid}/environ") or "").split("\0")
        # A program that sets its own title wipes its environment there.
        variables = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        return variables.get(name, "") if variables else None

    def kernel_log(self, pattern: re.Pattern[str]) -> list[str] | None:
        """This boot's kernel messages that match, oldest first. None if the log cannot be read.

        As in dmesg, a message starts with its seconds since boot in brackets, where those are known.
        """
        try:
            lines = self._read_kmsg().splitlines()
        except OSError:
            lines = self._ask_for_kernel_log().splitlines()
            if not lines:
                return None
        return [_KMSG_PREFIX.sub(_as_in_dmesg, line) for line in lines if pattern.search(line)]

    def _ask_for_kernel_log(self) -> str:
        # Members of `adm` and `systemd-journal` may read the journal, though not /dev/kmsg.
        options = ("--dmesg", "--quiet", "--output=short-monotonic", "--no-hostname", "--lines=20000")
        output = self._start("journalctl", *options)
        if output is None and not self.exists("dev/kmsg"):
            # A container lacks the device, and may still be allowed the system call.
            output = self._start("dmesg")
        return output.stdout.strip() if output and output.status == 0 else ""

    def _read_kmsg(self) -> str:
        data = bytearray()
        descriptor = os.open(self.locate("dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
        try:
            # Some containers put /dev/null or the console there, which would pass for a clean log.
            if os.fstat(descriptor).st_rdev not in (0, _KMSG_DEVICE):
                raise OSError("not the kernel's log")
            while len(data) < 16 * MAX_FILE_BYTES:
                try:
                    record = os.read(descriptor, 2**14)
                except BrokenPipeError:  # The ring buffer overtook the reader.
                    continue
                except BlockingIOError:
                    break
                if not record:
                    break
                data += record
        finally:
            os.close(descriptor)
        return data.decode(errors="replace")

    def _start(self, tool: str, *arguments: str) -> Output | None:
        """Like `run`, and never part of a capture."""
        path = self._find_tool(tool)
        return Machine._run(self, tool, [path], arguments, None) if path else None

    def _run(self, tool: str, program: list[str], arguments: Sequence[str], user: str | None) -> Output:
        # Leaves time to kill the tool and report it before the whole pass is given up.
        seconds = min(self.settings.tool_seconds, self.deadline - time.monotonic() - 2)
        return self._children.run(tool, [*program, *arguments], self._environment(program[0]), seconds, user)

    def _find_tool(self, tool: str) -> str | None:
        for folder in self._folders((*_SYSTEM_FOLDERS, *_VENDOR_FOLDERS, *self._rocm_folders()), "PATH"):
            # Some tools go by the name that they were called with, so their own link stays if it works.
            for path in (f"{self.locate(folder)}/{tool}", self.locate(f"{folder}/{tool}")):
                if os.path.isfile(path):
                    return path
        return None

    def _rocm_folders(self) -> list[str]:
        return [f"opt/{name}/bin" for name in reversed(self.names("opt", "rocm-.*"))]

    def _folders(self, usual: Sequence[str], variable: str) -> Iterator[str]:
        # In WSL2 only Windows' own copy works, and a distribution's package may shadow it.
        yield WSL_FOLDER
        if self.is_real:
            yield from (path[1:] for path in os.environ.get(variable, "").split(":") if path.startswith("/"))
        yield from usual

    def _environment(self, program: str) -> dict[str, str]:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GPUFLEET_")}
        path = [environment.get("PATH"), *(f"/{folder}" for folder in _SYSTEM_FOLDERS)]
        environment |= {"PATH": ":".join(filter(None, path)), "LC_ALL": "C"}
        in_wsl = [self.locate(WSL_FOLDER)] if self.exists(WSL_FOLDER) else []
        libraries = [*in_wsl, environment.get("LD_LIBRARY_PATH"), *self._libraries_beside(program)]
        if any(libraries):
            environment["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
        return environment

    def _libraries_beside(self, program: str) -> list[str]:
        """For a driver that is installed apart from the system, as the GPU Operator's is."""
        for prefix in _DRIVER_PREFIXES:
            if program.startswith(self.locate(f"{prefix}/bin")):
                own = (self.locate(folder) for folder in _LIBRARY_FOLDERS if folder.startswith(prefix))
                # Such a folder can hold a container's libc, which must not shadow the system's.
                return [*_SYSTEM_LIBRARIES, *own]
        return []


def _as_in_dmesg(prefix: re.Match[str]) -> str:
    return f"[{int(prefix[1]) / 1e6:.6f}] "
