import asyncio
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet_offers import spec
from gpufleet_offers.tolerations import parse_tolerations
from gpufleet_rpc.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("toleration", "valued", "bare"),
    [
        ("sku", True, True),
        ("sku:NoSchedule", True, True),
        ("sku=gpu", True, False),
        ("sku=gpu:NoSchedule", True, False),
        ("sku=", False, True),
        ("sku=gpu:NoExecute", False, False),
        ("sk", False, False),
        ("example.com/sku", False, False),
    ],
)
def test_what_a_toleration_tolerates(toleration, valued, bare):
    tolerations = parse_tolerations([toleration])
    assert ("sku=gpu:NoSchedule" in tolerations, "sku:NoSchedule" in tolerations) == (valued, bare)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "key"),
        ("a,b", "key"),
        ("a=b,c=d", "value"),
        ("a:noschedule", "effect"),
        ("a:NoSchedule-", "effect"),
    ],
)
def test_a_bad_toleration_names_the_wrong_part(text, words):
    with pytest.raises(InvalidArgumentError, match=words):
        parse_tolerations([text])


@given(
    st.lists(st.sampled_from(["a", "B", "=", ":", "/", ".", "-", " ", "\n", "NoExecute"]), max_size=6).map(
        "".join
    )
)
def test_any_text_is_refused_or_tolerates_the_taint_that_it_spells(text):
    try:
        tolerations = parse_tolerations([text])
    except InvalidArgumentError:
        return
    assert f"{text.partition(':')[0]}:NoExecute" in tolerations
    assert "other:NoExecute" not in tolerations


async def test_the_gateway_repeats_them_and_refuses_a_bad_one(services, inventory):
    http = (await services.gateway(inventory.address)).http
    assert (await http.get("/v1/offers?tolerations=sku=gpu&tolerations=spot")).json()["tolerations"] == [
        "sku=gpu",
        "spot",
    ]
    assert (await http.get("/v1/offers?tolerations=sku:Never")).status_code == 400


async def test_an_inventory_that_would_ignore_them_is_refused(inventory, shell, monkeypatch):
    def parse_as_before(**texts):
        return dataclasses.replace(spec.parse_demand(**texts), tolerations=parse_tolerations([]))

    monkeypatch.setattr("gpufleet_inventory.offers.service.parse_demand", parse_as_before)
    monkeypatch.setattr("gpufleet_inventory.fleets.service._CAPABILITIES", ())
    shell.environment["GPUFLEET_SERVER"] = str(inventory.address)
    (file := shell.folder / "fleet.yml").write_text("kubernetes: {kubeconfig: absent, tolerations: [sku]}")
    for command in (["offer", "--tolerate", "sku"], ["apply", "-y", "-f", file]):
        done = await asyncio.to_thread(shell.run, *command, status=1)
        assert "too old to tolerate taints" in done.stderr
