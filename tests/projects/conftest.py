from tests.support.projects import engines, fleet

__all__ = ["engines", "fleet"]
