"""One node with its objects, read as `offer --nodes` reads them."""

import json
import tempfile
from collections import Counter
from pathlib import Path

from gpufleet_kubernetes import node_files
from gpufleet_offers import search
from gpufleet_offers.spec import Demand
from tests.support.kubernetes import GPU


def read(*objects):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "nodes.json").write_text(json.dumps(objects))
        [instance] = node_files.read(path)
    return instance


def gfd(**labels):
    return {f"{GPU}.{key.replace('_', '-')}": str(value) for key, value in labels.items()}


def kinds(instance):
    return Counter(map(_kind, instance.info.accelerators))


def offered(instance):
    """How many of each kind are available, or their free shares."""
    return {
        _kind(each.gpu): each.free_shares or each.available
        for each in search.all_offers([instance], Demand()).offers
    }


def codes(instance):
    return [problem.code for problem in instance.info.problems]


def faults(instance):
    return [code for code in codes(instance) if code != "gpu_labels_missing"]


def _kind(gpu):
    return " ".join(filter(None, (f"{gpu.name or '?'}:{gpu.nominal_memory_gb or '?'}", gpu.profile)))
