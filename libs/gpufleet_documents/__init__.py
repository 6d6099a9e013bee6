"""Reads the YAML and JSON files that people write, with errors that give the line and column.

Whatever is wrong with a file is raised as `FailedPreconditionError`, with its place.
"""

from gpufleet_documents.loading import load, load_all, load_node, load_nodes
from gpufleet_documents.nodes import Dialect, Node, Place, suggestion

__all__ = ["Dialect", "Node", "Place", "load", "load_all", "load_node", "load_nodes", "suggestion"]
