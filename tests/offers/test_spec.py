import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_offers.ranges import Range
from gpufleet_offers.spec import VENDORS, GpuSpec, parse_demand, parse_gpu
from gpufleet_rpc.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2", GpuSpec(count=Range(2, 2))),
        ("1..", GpuSpec()),
        ("..4", GpuSpec(count=Range(0, 4))),
        ("4090", GpuSpec(count=Range(4090, 4090))),
        ("A10G,A100", GpuSpec(names=("A10G", "A100"))),
        ("A100:40GB:2", GpuSpec("", ("A100",), Range(40, 40), Range(2, 2))),
        ("nvidia:24GB..:1..4", GpuSpec("nvidia", (), Range(24), Range(1, 4))),
        ("24..80GB", GpuSpec(memory_gb=Range(24, 80))),
        ("AMD:192gb", GpuSpec("amd", (), Range(192, 192))),
        ("512MB..1.5TB", GpuSpec(memory_gb=Range(0.5, 1536))),
        (" 2 .. 4 : RTX 4090 ", GpuSpec(names=("RTX4090",), count=Range(2, 4))),
        ("TPU", GpuSpec("google")),
        ("tt:n300", GpuSpec("tenstorrent", ("n300",))),
    ],
)
def test_the_grammar(text, expected):
    assert parse_gpu(text) == expected


@pytest.mark.parametrize(
    ("text", "character", "suggestion"),
    [
        ("16G", 1, "Write 16GB"),
        ("H100:16GiB..", 6, "Write 16GB"),
        ("A100::2", 6, "one colon"),
        ("A100:", 6, "one colon"),
        ("1:2", 3, "like 1..2"),
        ("A100:H100", 6, "commas"),
        ("amd:nvidia", 5, "Name one"),
        ("40GB:80GB", 6, "40GB..80GB"),
        ("A100,,H100", 1, "one comma"),
        ("amd,nvidia", 1, "alone"),
        ("..", 1, "2..4"),
        ("1...4", 1, "two dots"),
        ("H100: 4..2", 6, "Write 2..4"),
        ("1TB..80GB", 1, "Write 80GB..1TB"),
        ("2-4", 1, "Write 2..4"),
        ("24GB+", 1, "`24GB..`"),
        ("8xH100", 1, "Write H100:8"),
        ("3090Ti", 1, "Write RTX3090Ti"),
        ("1g.10gb", 1, "Write MIG-1g.10gb"),
        ("H100=2", 1, "colons"),
        ("-1", 1, "whole number"),
        ("1.5", 1, "whole number"),
        ("\u0662", 1, "whole number"),
        ("1e9GB", 1, "not a size"),
        ("9" * 200, 1, "at most 1000000"),
        ("9" * 200 + "GB", 1, "at most 1024TB"),
    ],
)
def test_an_error_gives_the_place_and_a_suggestion(text, character, suggestion):
    with pytest.raises(InvalidArgumentError, match=f"at character {character}: ") as raised:
        parse_gpu(text)
    assert suggestion in str(raised.value)


@pytest.mark.parametrize("field", ["gpu", "cpu", "memory"])
def test_the_length_limit_is_stated(field):
    with pytest.raises(InvalidArgumentError, match=r"5000 characters\. Write at most 256"):
        parse_demand(**{field: "1" * 5000})


def test_one_value_for_the_host_is_a_minimum():
    assert parse_demand(cpu="16").cpus == Range(16, math.inf)
    assert parse_demand(memory="64").memory_gb == parse_demand(memory="64gb..").memory_gb == Range(64)
    assert parse_demand(cpu="16..16").cpus == Range(16, 16)
    with pytest.raises(InvalidArgumentError, match=r"memory spec '64G'.*Write 64GB"):
        parse_demand(memory="64G")


@given(st.text("0123456789.:, -+GgTtBbMx") | st.text())
def test_any_text_is_read_or_refused(text):
    try:
        spec = parse_gpu(text)
    except InvalidArgumentError as error:
        assert str(error).isprintable()
    else:
        assert 0 <= spec.count.low <= spec.count.high


ends = st.lists(st.integers(1, 999), min_size=2, max_size=2).map(sorted)


@given(st.sampled_from(sorted(VENDORS)), ends, ends, st.permutations(range(4)), st.booleans())
def test_order_and_letter_case_do_not_matter(vendor, memory, count, order, upper):
    parts = [vendor, "a100,h100", "{}gb..{}gb".format(*memory), "{}..{}".format(*count)]
    text = ":".join(parts[place] for place in order)
    names = ("A100", "H100") if upper else ("a100", "h100")
    expected = GpuSpec(VENDORS[vendor], names, Range(*memory), Range(*count))
    assert parse_gpu(text.upper() if upper else text) == expected
