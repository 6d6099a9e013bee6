"""Generates Python from protos/. With --check, fails if the committed code is stale instead."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

PROJECT = Path(__file__).resolve().parent.parent
PROTOS = PROJECT / "protos"
LIBS = PROJECT / "libs"
GOOGLEAPIS = PROJECT / "third_party" / "googleapis"
DESCRIPTORS = Path("gpufleet", "descriptors.binpb")


def protoc(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", f"-I{GOOGLEAPIS}"]
    subprocess.run([*command, *arguments], check=True)


def generate(out: Path) -> None:
    scripts = Path(sysconfig.get_path("scripts"))
    protos = sorted(PROTOS.rglob("*.proto"))
    services = [proto for proto in protos if "\nservice " in proto.read_text()]
    (out / DESCRIPTORS).parent.mkdir(exist_ok=True)
    protoc(
        f"--plugin={scripts / 'protoc-gen-mypy'}",
        f"--python_out={out}",
        f"--mypy_out=quiet:{out}",
        f"--descriptor_set_out={out / DESCRIPTORS}",
        "--include_source_info",
        *protos,
    )
    protoc(
        f"--plugin={scripts / 'protoc-gen-mypy_grpc'}",
        f"--grpc_python_out={out}",
        f"--mypy_grpc_out=quiet:{out}",
        *services,
    )
    keep_only_comments(out / DESCRIPTORS)
    for proto in protos:
        package = out / proto.parent.relative_to(PROTOS)
        (package / "__init__.py").touch()
        (package.parent / "__init__.py").touch()


def keep_only_comments(path: Path) -> None:
    """Python's generated code drops comments, so the OpenAPI document takes them from this file."""
    descriptors = FileDescriptorSet.FromString(path.read_bytes())
    for file in descriptors.file:
        commented = [place for place in file.source_code_info.location if place.leading_comments]
        file.ClearField("source_code_info")
        for place in commented:
            file.source_code_info.location.add(path=place.path, leading_comments=place.leading_comments)
    path.write_bytes(descriptors.SerializeToString(deterministic=True))


def generated_files(folder: Path) -> dict[Path, bytes]:
    paths = [*folder.glob("gpufleet/*/v*/*.py*"), *folder.glob(str(DESCRIPTORS))]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def fresh_files() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        return generated_files(Path(scratch))


def update() -> None:
    fresh, present = fresh_files(), generated_files(LIBS)
    for path in present.keys() - fresh.keys():
        (LIBS / path).unlink()
    for path, content in fresh.items() - present.items():
        (LIBS / path).parent.mkdir(parents=True, exist_ok=True)
        (LIBS / path).write_bytes(content)


def check() -> None:
    differences = fresh_files().items() ^ generated_files(LIBS).items()
    if stale := sorted({str(path) for path, _ in differences}):
        sys.exit(f"Generated code is stale: {', '.join(stale)}. Run `make protos`.")


if __name__ == "__main__":
    if "--check" in sys.argv:
        check()
    else:
        update()
