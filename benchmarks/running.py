"""`gpufleet run` beside `docker run`, on a private engine."""

import importlib
from collections.abc import Iterator

from benchmarks.harness import ANY_PORT, GPUFLEET, IMPORT_GRPC, Bench, Result, median_ms
from gpufleet_sim.nvidia import add_nvidia
from gpufleet_sim.tree import Tree


def local_image(bench: Bench) -> Iterator[Result]:
    # By name, as the tests are not typed.
    docker = importlib.import_module("tests.support.docker")
    tree, state_dir = Tree(bench.folder / "root"), bench.folder / "shim"
    tree.add_host("gpu-server")
    add_nvidia(tree)
    with docker.private_engine() as engine:
        bench.environment |= engine.environment
        bench.inventory()
        where = ("--root", tree.root, "--state-dir", state_dir, "--docker-host", engine.url)
        bench.start(GPUFLEET, "shim", *ANY_PORT, *where)
        bench.run(GPUFLEET, "host", "add", f"unix:{state_dir}/shim.sock")
        ours, theirs, importing = median_ms(
            20,
            lambda: bench.run(GPUFLEET, "run", "--gpu", "1", docker.BUSYBOX, "true"),
            lambda: bench.run(engine.client, "run", "--rm", "--gpus", "1", docker.BUSYBOX, "true"),
            lambda: bench.run(*IMPORT_GRPC),
        )
    yield Result("gpufleet run, a local image", ours, theirs + 3 * importing, "docker run+3 imports", "ms", 1)
