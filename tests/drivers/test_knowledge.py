from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_drivers import cuda, requirements, tables
from gpufleet_drivers.cuda import Fit
from gpufleet_drivers.platforms import Platform
from gpufleet_drivers.versions import numbers, parse_cuda, parse_range
from gpufleet_rpc.errors import InvalidArgumentError

H100 = Platform("nvidia", "H100", "NVIDIA H100 80GB HBM3", "9.0")
T4 = Platform("nvidia", "T4", "Tesla T4", "7.5")
V100 = Platform("nvidia", "V100")
B200 = Platform("nvidia", "B200", "NVIDIA B200", "10.0")
GEFORCE = Platform("nvidia", "RTX4090", "NVIDIA GeForce RTX 4090", "8.9")
WINDOWS = GEFORCE._replace(wsl=True)
ORIN = Platform("nvidia", "Orin", "Orin (nvgpu)", "8.7")
WINDOW = "cuda>=12.4 brand=tesla,driver>=470,driver<471"

versions = st.lists(st.integers(0, 999), min_size=3, max_size=3)


def on(card, driver, reported_cuda=""):
    return card._replace(driver=driver, reported_cuda=reported_cuda)


def spelt(parts):
    return ".".join(map(str, parts))


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        (">=570", ["570", "570.26", "1000.1"], ["565.99", "99", "", "amdgpu"]),
        (">= 570.86", ["570.172.08"], ["570.9", "570"]),
        ("570", ["570.172.08"], ["57.0", "5700"]),
        (">570", ["575.51"], ["570.172.08"]),
        ("535..570", ["535.54.03", "570.172.08"], ["530.30", "575"]),
        ("..6.12", ["6.8.5", "6.12.12-rc1"], ["6.14"]),
        (">=535, <580,!=575", ["570.1"], ["575.51.03", "580.65.06"]),
    ],
)
def test_ranges(text, inside, outside):
    assert [each for each in inside + outside if each in parse_range(text)] == inside


@pytest.mark.parametrize(
    "text", ["", "..", "=>570", "570-580", "580..535", "\u0665\u0667", "R570", "5" * 5000, "570,"]
)
def test_a_malformed_range_gets_an_example(text):
    with pytest.raises(InvalidArgumentError, match=r"Write .*535\.\.5"):
        parse_range(text)


@pytest.mark.parametrize("text", ["", "twelve", "12.", "12,8", ">=12", "570.26", "0", "12.8\x1b"])
def test_a_malformed_cuda_version_gets_an_example(text):
    with pytest.raises(InvalidArgumentError, match=r"like 12\.8"):
        parse_cuda(text)


@given(versions, versions)
def test_versions_compare_as_numbers(one, other):
    assert (spelt(one) in parse_range(f">={spelt(other)}")) == (one >= other)
    assert (numbers(spelt(one)) < numbers(f"{spelt(other)}.0")) == (one < other)


@given(st.text("0123456789.,<>=! x", max_size=12))
def test_any_range_is_read_or_refused(text):
    try:
        found = parse_range(text)
    except InvalidArgumentError as error:
        assert "Write" in str(error)
    else:
        assert found.bounds and parse_range(found.text) == found


@pytest.mark.parametrize(
    ("platform", "version", "fit", "least"),
    [
        (on(H100, "570.172.08"), "12.8.1", Fit.RUNS, ""),
        (on(H100, "570.9"), "12.8", Fit.MINOR_VERSION, "570.26"),
        (on(H100, "535.183.01", "12.2"), "12.8", Fit.MINOR_VERSION, "570.26"),
        (on(H100, "535.183.01"), "13", Fit.FORWARD, "580.65.06"),
        (on(H100, "575.51.03"), "13.0", Fit.CANNOT, "580.65.06"),
        (on(GEFORCE, "570.172.08"), "13.0", Fit.CANNOT, "580.65.06"),
        (on(GEFORCE, "570.172.08"), "11.3", Fit.RUNS, ""),
        (on(T4, "450.80.02"), "11.8", Fit.MINOR_VERSION, "520.61.05"),
        (on(T4, "450.51.05"), "11.8", Fit.CANNOT, "520.61.05"),
        (on(V100, "580.65.06", "13.0"), "13.0", Fit.CANNOT, ""),
        (on(B200, "580.65.06"), "12.4", Fit.CANNOT, ""),
        (on(H100, "570.172.08", "12.8"), "12.10", Fit.UNKNOWN, ""),
        (on(V100, "535.183.01"), "14.0", Fit.UNKNOWN, ""),
        (on(H100, "700.1"), "14.0", Fit.UNKNOWN, ""),
        (on(H100, "700.1"), "12.8", Fit.RUNS, ""),
        (on(H100, "700.1", "14.1"), "14.0", Fit.RUNS, ""),
        (on(H100, "535.183.01", "12.8"), "12.8", Fit.MINOR_VERSION, "570.26"),
        (on(H100, "580.82.07", "12.4"), "13.0", Fit.RUNS, ""),
        (on(H100, "565.57.01", "12.7"), "12.7", Fit.RUNS, ""),
        (on(H100, "570", "12.8"), "12.8", Fit.RUNS, ""),
        (on(T4._replace(product="NVIDIA T1000 8GB"), "570.26"), "13.0", Fit.CANNOT, "580.65.06"),
        (on(ORIN, "36.4.0"), "12.6", Fit.UNKNOWN, ""),
        (on(ORIN, "540.4.0", "12.6"), "12.6", Fit.RUNS, ""),
        (on(ORIN, "540.4.0", "12.6"), "12.8", Fit.MINOR_VERSION, ""),
        (H100, "12.8", Fit.UNKNOWN, ""),
        (on(WINDOWS, "581.15"), "12.8", Fit.UNKNOWN, ""),
        (on(WINDOWS, "560.94", "12.6"), "12.8", Fit.MINOR_VERSION, "570"),
        (on(WINDOWS, "572.16", "12.8"), "13.0", Fit.CANNOT, "580"),
        (Platform("amd", driver="6.12.12"), "12.8", Fit.CANNOT, ""),
    ],
)
def test_cuda(platform, version, fit, least):
    verdict = cuda.judge(platform, parse_cuda(version))
    assert (verdict.fit, verdict.least_driver) == (fit, least)


def test_the_end_of_a_branch():
    def ended(driver, month):
        return bool(tables.end_of_life(numbers(driver), date(2026, month, 28)))

    assert (ended("535.183", 6), ended("535.183", 7)) == (False, True)
    assert [each for each in ("575.51", "580.65", "620.70", "700.1", "") if ended(each, 7)] == ["575.51"]


@pytest.mark.parametrize(
    ("platform", "expression", "fit", "least"),
    [
        (on(GEFORCE, "550.54.14"), WINDOW, Fit.RUNS, ""),
        (on(T4, "470.82"), WINDOW, Fit.FORWARD, "550.54.14"),
        (on(GEFORCE, "470.82"), WINDOW, Fit.CANNOT, "550.54.14"),
        (on(T4, "535.183.01"), WINDOW, Fit.CANNOT, "550.54.14"),
        (on(T4, "460.27.03"), WINDOW, Fit.CANNOT, "470"),
        (on(H100, "535.183.01"), "cuda>=12.8 brand=NVIDIA,driver>=535", Fit.MINOR_VERSION, "570.26"),
        (on(T4, "570.26"), "cuda=12.8.0,arch>=7.5,brand!=geforce", Fit.RUNS, ""),
        (on(T4, "570.26"), "arch>=8", Fit.CANNOT, ""),
        (on(V100, "580.65.06"), "cuda>=13.0", Fit.CANNOT, ""),
        (on(T4, "570.26"), "cuda>=14", Fit.UNKNOWN, ""),
        (on(T4, "570.26", "12.8"), "cuda>=14", Fit.UNKNOWN, ""),
        (on(T4, "535.183.01", "12.8"), "cuda>=12.8", Fit.CANNOT, "570.26"),
        (on(T4, "570.26", "12.2"), "cuda>=12.8", Fit.RUNS, ""),
        (on(T4, "440.33.01"), "cuda>=12.8", Fit.CANNOT, "570.26"),
        (T4, "cuda>=12", Fit.UNKNOWN, ""),
        (on(T4, "570.26"), "colour=red", Fit.CANNOT, ""),
        (on(T4, "570.26"), "cuda>=12 colour=red", Fit.RUNS, ""),
    ],
)
def test_requirements(platform, expression, fit, least):
    verdict = requirements.judge(platform, [expression])
    assert (verdict.fit, verdict.least_driver) == (fit, least)


def test_a_driver_that_says_it_lacks_a_version_beyond_the_tables_does_not_start_it():
    assert requirements.check(on(T4, "570.26", "12.8"), ["cuda>=14"]).fit is Fit.CANNOT


def test_the_variables_that_count():
    read = requirements.of_environment
    image = {"CUDA_VERSION": "12.8.1", "NVIDIA_REQUIRE_ARCH": "arch>=8", "NVIDIA_REQUIRE_JETPACK_X": "csv"}
    assert read(image) == read(image | {"NVIDIA_DISABLE_REQUIRE": "yes"}) == ["arch>=8", "cuda>=12.8"]
    assert read(image | {"NVIDIA_REQUIRE_CUDA": "cuda>=12.0"}) == ["arch>=8", "cuda>=12.0"]
    assert read(image | {"NVIDIA_DISABLE_REQUIRE": "True"}) == []


TRUTH = {"cuda>=12.2": True, "cuda>12.2": False, "driver<536": True, "brand=geforce": False, "arch=9": True}


@given(st.lists(st.lists(st.sampled_from(list(TRUTH)), min_size=1, max_size=3), min_size=1, max_size=3))
def test_a_space_is_or_and_a_comma_is_and(alternatives):
    verdict = requirements.check(on(H100, "535.183.01", "12.2"), [" ".join(map(",".join, alternatives))])
    assert (verdict.fit is Fit.RUNS) == any(all(map(TRUTH.get, terms)) for terms in alternatives)


@given(st.lists(st.sampled_from([*TRUTH, " ", ",", "=", ".", "9", "secret", "\n"]), max_size=8))
def test_any_expression_gets_a_printable_verdict(pieces):
    assert requirements.judge(on(H100, "535.183.01"), ["".join(pieces)]).reason.isprintable()
