import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_documents import load, load_all, load_node
from gpufleet_rpc.errors import FailedPreconditionError

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
TOWER = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))
PADDING = " " * 200_000
TEXT = st.text(st.characters(categories=["L", "N", "P", "Zs"]))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=10,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "file.yml"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["name: zoë\nports:\n  - 22\n", '{\n\t"name": "zoë",\n\t"ports": [22]\n}\n'])
def test_however_it_was_saved(saved, encoding, newline, text):
    path = saved(text.replace("\n", newline).encode(encoding))
    assert load(path) == load_node(path).plain() == {"name": "zoë", "ports": [22]}


def test_scalars_are_those_of_yaml_1_2(saved):
    path = saved("[no, 0000:17:00.0, 2024-01-02, 010, 0x10, 1e3, '1', !!str 2, ~, True, {1: a}]")
    assert load(path) == ["no", "0000:17:00.0", "2024-01-02", 10, 16, 1e3, "1", "2", None, True, {"1": "a"}]


def test_anchors_merge(saved):
    path = saved("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}")
    assert load(path)["c"] == {"x": 3, "y": 1, "z": 2}


@pytest.mark.parametrize("text", ["---\na: 1\n---\n---\na: 2\n", '{"a": 1}\n{"a": 2}\n'])
def test_several_documents(saved, text):
    assert load_all(saved(text)) == [{"a": 1}, {"a": 2}]


BAD = {
    ":3:1: The key 'a' is already on line 1": "a: 1\nb: 2\na: 3",
    ":1:10: The key 'a' is already": '{"a": 1, "a": 2}',
    "the key 'a' is given twice": '{"a": 1, "a": 2}' + PADDING,
    ":2:1: This is not valid JSON": '{"a": 1\n"b": 2}' + PADDING,
    ":2:1: This is not valid YAML: indent with spaces": "a:\n\tb: 1",
    ":1:3: Replace this no-break space": "a:\xa01\nb: 2",
    ":2:4: This is not UTF-8": b"a: 1\nb: \xe9",
    ":1:4: This is a control character": "a: \x1b",
    "aliases expand": BOMB,
    "This is nested more than 100 deep": TOWER,
    ":1:102: This is nested": "[" * 50_000,
    "it is nested more than 100 deep": "[" * 200 + "]" * 200 + PADDING,
    "No finished anchor": "a: &a [*a]",
    "is not supported": "a: !!python/object/apply:os.getpid []",
    "not valid YAML 1.2": 'a: "\\UFFFFFFFF"',
    "too large": " " * (2**20 + 1),
    "is empty": "# nothing\n",
    "holds 2 documents": "a: 1\n---\na: 2",
}


@pytest.mark.parametrize("words", BAD)
def test_what_is_wrong_is_said(saved, words):
    with pytest.raises(FailedPreconditionError, match=r"file\.yml") as raised:
        load(saved(BAD[words]))
    assert words in str(raised.value)


def test_a_schema_error_has_its_place_and_a_suggestion(saved):
    node = load_node(saved("user: a\nprot: [22]"))
    with pytest.raises(FailedPreconditionError, match=r":2:1: Unknown key 'prot'. Did you mean `port`\?"):
        node.fields(["user", "port"])
    with pytest.raises(FailedPreconditionError, match=r":2:7: `prot` must be a whole number .*, not a list"):
        node.fields(["user", "prot"])["prot"].integer(1, 9)


@given(VALUES)
def test_both_parsers_read_json_alike(saved, value):
    path = saved(json.dumps([value], ensure_ascii=False))
    assert load(path) == load_node(path).plain() == [value]


@given(st.binary() | st.text("ab1 \n\t:-[]{},&*!|>'\"#%?<\\"))
def test_any_file_is_read_or_refused_by_name(saved, content):
    try:
        assert None not in load_all(saved(content))
    except FailedPreconditionError as error:
        assert "file.yml" in str(error)
