"""Reading the YAML and JSON files that people write.

Whatever is wrong with a file is raised as `FailedPreconditionError`, with its place.
"""

from gpufleet_documents.loading import load, load_all, load_node
from gpufleet_documents.nodes import Node, Place, suggestion

__all__ = ["Node", "Place", "load", "load_all", "load_node", "suggestion"]
