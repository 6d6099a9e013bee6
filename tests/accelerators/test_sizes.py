import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_accelerators.sizes import nominal_gb


@pytest.mark.parametrize(
    ("sold", "reported"),
    [
        (1, [256, 981, 1024]),
        (2, [1998, 2004]),
        (5, [4864, 5120]),
        (6, [5912]),
        (8, [7611, 8105, 8176]),
        (10, [9728, 9984, 10240]),
        (11, [10989, 11178, 11264]),
        (12, [11441, 12272]),
        (16, [15109, 15360, 16376, 16400]),
        (20, [19968, 20475]),
        (22, [22528]),
        (24, [22888, 23028, 24512, 24564]),
        (28, [28672]),
        (32, [30712, 32510, 32607]),
        (36, [36500]),
        (40, [40320, 40537]),
        (48, [45776, 46068, 49140]),
        (80, [81559, 81920]),
        (94, [95830]),
        (96, [97871, 97887, 92000]),
        (128, [122570, 131072]),
        (141, [143771]),
        (144, [146831]),
        (180, [183359]),
        (186, [189471]),
        (192, [196288, 196592]),
        (288, [275040, 284208, 294896]),
        (1000, [1023500]),
    ],
)
def test_size_as_sold_needs_no_name(sold, reported):
    assert {nominal_gb(mib) for mib in reported} == {sold}


@pytest.mark.parametrize(
    ("mib", "name", "sold"),
    [
        (182632, "B200", 180),
        (49140, "RTX4090", 48),
        (4096, "A10", 4),
        (9984, "H100", 10),
        (None, "RTXPRO6000", 96),
        (0, "L40S", 48),
        (None, "A100", None),
        (None, "GH200", None),
        (None, "Z9000", None),
        (None, None, None),
    ],
)
def test_the_catalogue_yields_to_the_device(mib, name, sold):
    assert nominal_gb(mib, name) == sold


@given(st.integers(1024, 2**21))
def test_the_size_is_never_far_from_what_was_reported(mib):
    assert mib - 32 <= nominal_gb(mib) * 1024 <= max(mib * 1.1, mib + 1024)
