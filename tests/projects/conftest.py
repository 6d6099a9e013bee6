from tests.projects.rig import engines, fleet

__all__ = ["engines", "fleet"]
