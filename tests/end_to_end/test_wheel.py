import subprocess
import sys
import sysconfig
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.support.needs import PROJECT


def compiled(folder):
    command = [Path(sys.executable).with_name("buf"), "build", folder, "--as-file-descriptor-set", "-o", "-"]
    built = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return {file.name: file for file in FileDescriptorSet.FromString(built).file}


def test_a_wheel_outside_the_checkout_has_the_protos_and_runs_the_demo(shell, tree, tmp_path):
    def python(*arguments, program=sys.executable):
        return subprocess.run(
            [program, *arguments], check=True, capture_output=True, text=True, cwd=tmp_path
        ).stdout

    # This makes the sdist, and the wheel from that.
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, PROJECT)
    python("-m", "venv", "--without-pip", "venv")
    installed = tmp_path / "venv/bin/python"
    python("-m", "pip", "--python", installed, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    # Lends the dependencies. The checkout is not lent, as its own .pth file is not read there.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert python("-c", "import gpufleet; print(gpufleet.__file__)", program=installed).startswith(
        str(packages)
    )
    protos = packages / "gpufleet/protos"
    assert (protos / "buf.gen.yaml").read_text() == (PROJECT / "buf.gen.yaml").read_text()
    assert compiled(protos) == compiled(PROJECT)
    fingerprint = "from gpufleet_ssh.builds import this_build; print(this_build().name)"
    assert python("-c", fingerprint, program=installed) == python("-c", fingerprint)
    shell.program = str(tmp_path / "venv/bin/gpufleet")
    up = shell.up("--demo", "--root", tree.root)
    assert "MI300X:192GB:8" in shell.run("fleet").stdout
    assert up.stop() == 0
