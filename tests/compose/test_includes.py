"""What `include` refuses. What it means is compared with Compose in test_against_config.py."""

import pytest

from gpufleet_rpc.errors import FailedPreconditionError

SERVICE = "services: {a: {image: a}}"


@pytest.mark.parametrize(
    ("files", "place", "words"),
    [
        ({"compose.yaml": "include: [./compose.yaml]"}, "compose.yaml:1", "includes itself"),
        (
            {"a.yaml": "include: [b/b.yaml]", "b/b.yaml": "include: [../a.yaml]"},
            "b.yaml:1",
            "includes itself",
        ),
        ({"a.yaml": "include: [{path: [b.yaml, a.yaml]}]", "b.yaml": SERVICE}, "a.yaml:1", "includes itself"),
        ({"a.yaml": "include: ['oci://example.com/a']"}, "a.yaml:1", "Download it"),
        ({"a.yaml": "include: b.yaml"}, "a.yaml:1", "must be a list"),
        ({"a.yaml": "include: [{path: []}]"}, "a.yaml:1", "a list of files"),
        ({"a.yaml": "include: [{file: b.yaml}]"}, "a.yaml:1", "'file' is not supported"),
        ({"a.yaml": "include: [{path: b.yaml, env_file: c}]", "b.yaml": SERVICE}, "a.yaml:1", "no readable"),
        ({"a.yaml": "services:\n  a: {imag: a}"}, "a.yaml:2", "Did you mean `image`?"),
        ({"a.yaml": f"{SERVICE}\nvolume: {{}}"}, "a.yaml:2", "Did you mean `volumes`?"),
        (
            {"a.yaml": "include: [0]"} | {str(n): f"include: [{n + 1}]" for n in range(30)},
            ":1",
            "nested more than 20",
        ),
        (
            {"a.yaml": "include: [0]", "15": SERVICE}
            | {str(n): f"include: [{n + 1}, {n + 1}]" for n in range(15)},
            ":1",
            "more than 200 files",
        ),
    ],
)
def test_a_bad_include_is_refused_at_its_place(folder, files, place, words):
    for name, content in ({"compose.yaml": "include: [a.yaml]"} | files).items():
        folder.write(name, content)
    with pytest.raises(FailedPreconditionError) as refusal:
        folder.load()
    assert f"{place}:" in str(refusal.value)
    assert words in str(refusal.value)


def test_a_file_with_only_comments_adds_nothing(folder):
    folder.write("local.yaml", "# Yours.")
    assert folder.load(f"include: [local.yaml]\n{SERVICE}") == folder.load(SERVICE)
