from pathlib import PurePath

from google.protobuf.descriptor_pb2 import FileDescriptorSet, FileOptions

from tests.support.needs import PROJECT


def test_every_proto_has_the_options_for_go_and_java():
    files = FileDescriptorSet.FromString((PROJECT / "libs/gpufleet/descriptors.binpb").read_bytes()).file
    protos = PROJECT / "protos"
    assert {protos / file.name for file in files} == set(protos.rglob("*.proto"))
    for file in files:
        path = PurePath(file.name)
        assert file.options == FileOptions(
            go_package=f"{path.parent};{''.join(path.parent.parts[1:])}",
            java_multiple_files=True,
            java_outer_classname=path.stem.title().replace("_", "") + "Proto",
            java_package=file.package,
        ), file.name
