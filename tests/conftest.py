import pytest
from hypothesis import settings

from gpufleet_sim.tree import Tree

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def tree(tmp_path):
    """An empty root."""
    return Tree(tmp_path / "root")
