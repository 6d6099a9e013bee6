import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_accelerators.names import short_name
from tests.support.needs import corpus_file


def test_every_name_in_the_corpus():
    with corpus_file("nvidia/names.tsv").open() as table:
        expected = {row["raw"]: row["canonical"] for row in csv.DictReader(table, delimiter="\t")}
    assert len(expected) > 500
    assert {raw: short_name(raw) for raw in expected} == expected


@pytest.mark.parametrize(
    ("raw", "name"),
    [
        ("NVIDIA GeForce RTX 7090 Ti SUPER", "RTX7090TiSUPER"),
        ("NVIDIA-RTX-PRO-8000-Rubin-Server-Edition-MIG-1g.48gb", "RTXPRO8000"),
        ("NVIDIA RTX PRO 6000D Blackwell", "RTXPRO6000D"),
        ("nvidia-r300-nvl-576gb", "R300NVL"),
        ("GeForce GTX TITAN X", "GTXTITANX"),
        ("GeForce GTX TITAN", "GTXTITAN"),
        ("NVIDIA Graphics Device", "GraphicsDevice"),
        ("NVIDIA", None),
        ("", None),
    ],
)
def test_names_outside_the_corpus(raw, name):
    assert short_name(raw) == name


@given(st.lists(st.sampled_from(["NVIDIA", "RTX", "PRO", "A40", "4090", "Ti", "MIG", "Ada"]) | st.text()))
def test_a_label_and_its_product_get_one_name_that_is_safe_to_type(words):
    name = short_name(" ".join(words))
    assert name == short_name("-".join(words))
    assert name is None or (name.isascii() and name.isalnum())
