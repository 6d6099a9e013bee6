"""Writes the files of a simulated host, as a folder that `--root` takes."""

import os
import shutil
import uuid
from pathlib import Path

# What runs on a busy card.
JOB = "python3"


class Tree:
    """Builds a simulated host's root folder, with its sysfs, procfs and vendor tools."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def write(self, path: str, text: object = "") -> None:
        """Replaces the file in one step, as a shim may be reading it."""
        draft = self._place(f"{path}.draft")
        draft.write_text(f"{text}\n" if text != "" else "")
        draft.replace(self.root / path)

    def link(self, path: str, target: str) -> None:
        """Both paths start at the root."""
        place = self._place(path)
        place.unlink(missing_ok=True)
        place.symlink_to(os.path.relpath(self.root / target, place.parent))

    def remove(self, folder: str) -> None:
        shutil.rmtree(self.root / folder, ignore_errors=True)

    def add_process(self, pid: int, name: str = JOB) -> None:
        self.write("etc/passwd", "root:x:0:0::/root:/bin/sh\nada:x:1000:1000::/home/ada:/bin/sh")
        self.write(f"proc/{pid}/comm", name)
        self.write(f"proc/{pid}/status", f"Name:\t{name}\nUid:\t1000\t1000\t1000\t1000")

    def add_tool(self, path: str, shell_script: str) -> None:
        draft = self._place(f"{path}.draft")
        draft.write_text(f"#!/bin/sh\n{shell_script}\n")
        draft.chmod(0o755)
        draft.replace(self.root / path)

    def add_host(self, hostname: str, *, cpus: int = 64, memory_gib: int = 512, wsl: bool = False) -> None:
        kernel = "6.6.87.2-microsoft-standard-WSL2" if wsl else "6.8.0-79-generic"
        self.write("proc/sys/kernel/hostname", hostname)
        self.write("proc/sys/kernel/osrelease", kernel)
        self.write("proc/sys/kernel/arch", "x86_64")
        self.write("proc/sys/kernel/random/boot_id", uuid.uuid4())
        self.write("proc/cpuinfo", "processor\t: 0\nmodel name\t: Simulated CPU")
        self.write("proc/meminfo", f"MemTotal:       {memory_gib * 2**20} kB")
        self.write("sys/devices/system/cpu/online", f"0-{cpus - 1}")
        self.write("etc/os-release", 'PRETTY_NAME="Ubuntu 24.04.3 LTS"\nID=ubuntu')
        self.write("dev/kmsg", f"5,0,0,-;Linux version {kernel}")
        for tool in ("docker", "nvidia-ctk", "habana-container-runtime"):
            self.add_tool(f"usr/bin/{tool}", "exit 1")

    def add_pci(
        self,
        address: str,
        pci_id: str,
        *,
        class_code: int = 0x030200,
        driver: str | None = None,
        numa_node: int = -1,
        bridges: tuple[str, ...] = (),
    ) -> str:
        """Adds a device beneath a root port and its switches, and returns its folder."""
        vendor, device = pci_id.split(":")
        host_bridge = f"pci{(bridges[0] if bridges else address).rpartition(':')[0]}"
        folder = "/".join(("sys/devices", host_bridge, *bridges, address))
        event = [f"DRIVER={driver}"] if driver else []
        event += [f"PCI_CLASS={class_code:X}", f"PCI_ID={pci_id.upper()}", f"PCI_SLOT_NAME={address}"]
        self.write(f"{folder}/uevent", "\n".join(event))
        self.write(f"{folder}/vendor", f"0x{vendor}")
        self.write(f"{folder}/device", f"0x{device}")
        self.write(f"{folder}/class", f"0x{class_code:06x}")
        self.write(f"{folder}/numa_node", numa_node)
        self.link(f"sys/bus/pci/devices/{address}", folder)
        if driver:
            self.link(f"sys/bus/pci/drivers/{driver}/{address}", folder)
            self.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
        return folder

    def _place(self, path: str) -> Path:
        place = self.root / path
        place.parent.mkdir(parents=True, exist_ok=True)
        return place
