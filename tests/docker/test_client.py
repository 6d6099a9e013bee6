import itertools
import json
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_docker import images
from gpufleet_docker.engine import Engine
from gpufleet_docker.errors import EngineHungError
from gpufleet_docker.streams import Frames, JsonLines

cuts = st.lists(st.integers(0, 200))


def pieces(data, positions):
    edges = [0, *sorted(positions), len(data) + 200]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


@given(st.lists(st.tuples(st.booleans(), st.binary(max_size=30))), cuts)
def test_frames_survive_any_split(frames, positions):
    wire = b"".join(struct.pack(">BxxxI", 1 + stderr, len(data)) + data for stderr, data in frames)
    parser = Frames()
    parsed = [each for piece in pieces(wire, positions) for each in parser.feed(piece)]
    assert [(stderr, byte) for stderr, data in parsed for byte in data] == [
        (stderr, byte) for stderr, data in frames for byte in data
    ]


@given(st.lists(st.dictionaries(st.text(), st.text(), max_size=3), max_size=5), cuts)
def test_json_lines_survive_any_split(values, positions):
    wire = "".join(f"{json.dumps(each, ensure_ascii=False)}\r\n" for each in values).encode()
    parser = JsonLines()
    assert [each for piece in pieces(wire, positions) for each in parser.feed(piece)] == values


async def test_a_full_backlog_is_a_hang(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as waiting:
        server.bind("docker.sock")
        server.listen(0)
        waiting.connect("docker.sock")
        with pytest.raises(EngineHungError):
            await Engine("unix://docker.sock").version()


@pytest.mark.parametrize(
    ("image", "registry", "repository", "tag"),
    [
        ("busybox", "docker.io", "busybox", "latest"),
        ("nvidia/cuda:12.8.1-base", "docker.io", "nvidia/cuda", "12.8.1-base"),
        ("index.docker.io/library/a", "docker.io", "index.docker.io/library/a", "latest"),
        ("registry-1.docker.io/library/a", "docker.io", "registry-1.docker.io/library/a", "latest"),
        ("NAS/a", "NAS", "NAS/a", "latest"),
        ("localhost/a", "localhost", "localhost/a", "latest"),
        ("localhost:5000/team/app", "localhost:5000", "localhost:5000/team/app", "latest"),
        ("example.test/app:1@sha256:ab12", "example.test", "example.test/app", "sha256:ab12"),
    ],
)
def test_image_names(image, registry, repository, tag):
    assert images.is_valid(image)
    assert (images.registry_of(image), images.split_tag(image)) == (registry, (repository, tag))
