import json
from pathlib import Path

import pytest

from gpufleet.inventory.v1.kubernetes_pb2 import Sharing
from gpufleet_kubernetes import node_files
from tests.support import needs

SHARING_ORDER = ["mig-single", "mig-mixed", "mps", "time-slicing", "vgpu"]


def summary(instance):
    """In the terms of the corpus's expected.json."""
    by_id = {each.id: each for each in instance.info.accelerators}
    cards = [each for each in by_id.values() if not each.profile]
    first = next(iter(cards or by_id.values()), None)
    resources = instance.kubernetes.resources
    sliced = [each for each in resources if "/mig-" in each.name]
    sharing = {Sharing.Name(each.sharing)[8:].lower().replace("_", "-") for each in resources}
    slices = {
        by_id[each.accelerator_ids[0]].profile: {
            "count": len(each.accelerator_ids),
            "memory_mib": by_id[each.accelerator_ids[0]].memory_mib,
        }
        for each in sliced
    }
    return {
        "vendor": first and first.vendor,
        "canonical": first and (first.name or None),
        "memory_mib": first and (first.memory_mib or None),
        "physical_count": None if by_id and not cards else len(cards),
        "allocatable_count": sum(each.allocatable for each in resources if each not in sliced),
        "driver_version": instance.gpu_driver.version or None,
        "sharing": next((each for each in SHARING_ORDER if each in sharing), "none"),
        "schedulable": instance.kubernetes.schedulable,
        **({"mig_slices": slices} if slices else {}),
    }


@pytest.mark.parametrize("name", needs.corpus_names("kubernetes/nodes/*.json"))
def test_each_node_gives_its_expected_values(name):
    expected = json.loads(needs.corpus_file("kubernetes/expected.json").read_text())[Path(name).name]
    [instance] = node_files.read(needs.corpus_file(name))
    assert summary(instance) == {key: expected[key] for key in expected.keys() - {"source", "status", "note"}}
    assert "node_malformed" not in [problem.code for problem in instance.info.problems]
