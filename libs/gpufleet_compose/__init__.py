"""Loads Docker Compose files as gpufleet projects.

Nothing is contacted, and no value of the environment reaches a message.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpufleet_compose.loading import Loaded, Outline, load, outline

__all__ = ["Loaded", "Outline", "load", "outline"]


def __getattr__(name: str) -> Any:
    # `gpufleet run` needs `credentials` alone, and should not wait for the rest.
    if name not in __all__:
        raise AttributeError(name)
    from gpufleet_compose import loading

    return getattr(loading, name)
