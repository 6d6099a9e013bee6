import json
import re
import subprocess
import sys

import pytest

from gpufleet.errors import FailedPreconditionError
from gpufleet_kubernetes import node_files
from tests.support.kubernetes import container, gpu_node, node, pod

A, B = gpu_node("a"), node("b")
UNQUOTED = """
kind: Node
metadata:
  name: a
  labels: {nvidia.com/gpu.product: Tesla-T4, nvidia.com/gpu.memory: 15360}
status:
  allocatable: {nvidia.com/gpu: 2}
---
metadata: {name: b}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "nodes").write_text(content if isinstance(content, str) else json.dumps(content))
        return node_files.read(tmp_path / "nodes")

    return read


@pytest.mark.parametrize(
    "content",
    [
        [B, A],
        [A, B, A],
        [A | {"kind": "node"}, B],
        {"kind": "List", "items": [A, {"kind": "Service"}, B]},
        {"kind": "NodeList", "items": [A | {"kind": None}, B | {"kind": None}]},
        f"\ufeff{json.dumps(A)}\r\n{json.dumps(B)}",
        UNQUOTED,
    ],
)
def test_every_form_reads_alike(read, content):
    found = [(each.name, len(each.info.accelerators), each.HasField("usage")) for each in read(content)]
    assert found == [("a", 2, False), ("b", 0, False)]


def test_pods_in_the_file_count_as_use(read):
    found = read([pod("job", "a", container(1)), A, gpu_node("c")])
    assert [each.kubernetes.resources[0].requested for each in found] == [1, 0]


def test_an_empty_list_has_no_nodes(read):
    assert read({"kind": "List", "items": []}) == []


def test_a_dash_is_standard_input():
    code = "import pathlib, gpufleet_kubernetes.node_files as f; print(f.read(pathlib.Path('-'))[0].name)"
    assert subprocess.check_output([sys.executable, "-c", code], input=json.dumps(A), text=True) == "a\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("NAME STATUS\na Ready", "This is not a Kubernetes object"),
        ([A, 7], "item 2: This is not a Kubernetes object"),
        ({"items": "a"}, "`items` must be a list"),
        ({"kind": "Status"}, "holds a 'Status' and no Node"),
        (f"{json.dumps(A)}\n---\nkind: Node", "document 2: This Node has no `metadata.name`"),
        ([A, node("a")], "item 2: An earlier Node is named 'a' too"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(read, content, words):
    with pytest.raises(FailedPreconditionError, match=re.escape(words)):
        read(content)
