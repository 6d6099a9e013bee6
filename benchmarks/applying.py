"""Applying a fleet file again, through real SSH servers. It needs `make tools`."""

import importlib
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import GPUFLEET, Bench, Result, median_ms
from gpufleet_sim.tree import Tree
from gpufleet_ssh import tunnel

_HOSTS = 20


def again(bench: Bench) -> Iterator[Result]:
    # The tests' helpers have no types, so they are kept from the type checker.
    sshd, installs = map(importlib.import_module, ("tests.support.sshd", "tests.support.installs"))
    home, root = bench.folder / "me", Tree(bench.folder / "root")
    root.add_host("gpu")
    bench.environment |= {"HOME": str(home), "SSH_AUTH_SOCK": ""}
    bench.inventory()
    key, wheels = (
        tunnel.ensure_key(home / ".ssh/id_ed25519"),
        installs.pack_dependencies(bench.folder / "wheels"),
    )

    def apply(file: Path) -> None:
        bench.run(
            "sh", "-c", '"$@" 2>/dev/null', "sh", GPUFLEET, "apply", "-y", "-f", file, "--wheels", wheels
        )

    def fleet(name: str, ports: list[int]) -> Path:
        config = {"root": str(root.root), "hosts": [f"127.0.0.1:{port}" for port in ports]}
        (file := bench.folder / f"{name}.yml").write_text(json.dumps({"ssh_config": config}))
        apply(file)
        return file

    with sshd.servers(bench.folder) as start:
        alone, *others = (start(key) for _ in range(_HOSTS + 1))
        one = fleet("one", [alone.port])
        for other in others:
            installs.copy_builds(alone.home, other.home)
        many = fleet("many", [other.port for other in others])
        measured, baseline = median_ms(7, lambda: apply(many), lambda: apply(one))
    yield Result(f"gpufleet apply again, {_HOSTS} hosts", measured, baseline, "1 host", "ms", 5)
