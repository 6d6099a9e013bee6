import subprocess
import sys
import sysconfig

from tests.support.needs import PROJECT


def test_the_demo_runs_from_a_wheel_outside_the_checkout(shell, tree, tmp_path):
    def python(*arguments, program=sys.executable):
        return subprocess.run(
            [program, *arguments], check=True, capture_output=True, text=True, cwd=tmp_path
        ).stdout

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, PROJECT)
    python("-m", "venv", "--without-pip", "venv")
    installed = tmp_path / "venv/bin/python"
    python("-m", "pip", "--python", installed, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    # Lends the dependencies. The checkout is not lent, as its own .pth file is not read there.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert python("-c", "import gpufleet; print(gpufleet.__file__)", program=installed).startswith(
        str(packages)
    )
    shell.program = str(tmp_path / "venv/bin/gpufleet")
    up = shell.up("--demo", "--root", tree.root)
    assert "MI300X:192GB:8" in shell.run("fleet").stdout
    assert up.stop() == 0
