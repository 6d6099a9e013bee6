from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_rpc.addresses import parse_address
from gpufleet_rpc.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("10.0.0.5:7412", "10.0.0.5:7412"),
        ("GPU-1.Example.org:1", "gpu-1.example.org:1"),
        ("[0:0::1]:7412", "[::1]:7412"),
        ("unix:/run/a b/shim.sock", "unix:/run/a b/shim.sock"),
        ("unix:///run/shim.sock", "unix:/run/shim.sock"),
    ],
)
def test_an_address_has_one_spelling(text, normal):
    assert str(parse_address(text)) == normal


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "host:port"),
        ("gpu-1", "host:port"),
        ("http://gpu-1:7412", "host:port"),
        ("::1:7412", "host:port"),
        ("gpu-1:0", "from 1 to 65535"),
        ("gpu-1:70000", "from 1 to 65535"),
        ("300.1.1.1:7412", "no IP address"),
        ("a b:7412", "only letters"),
        ("a\n:7412", "only letters"),
        ("unix:", "path of a socket"),
        ("unix:shim.sock", "absolute"),
    ],
)
def test_a_bad_address_says_what_is_wrong(text, advice):
    with pytest.raises(InvalidArgumentError, match=advice):
        parse_address(text)


def test_a_relative_socket_starts_at_the_base():
    assert str(parse_address("unix:state/shim.sock", base=Path("/srv"))) == "unix:/srv/state/shim.sock"


@given(
    st.lists(st.sampled_from(["unix:", "/", ":", "[", "]", "::1", "7", ".", "a", "%", "\0", "é"])).map(
        "".join
    )
)
def test_any_text_is_refused_or_survives_being_stored(text):
    try:
        address = parse_address(text)
    except InvalidArgumentError:
        return
    assert parse_address(str(address)) == address
