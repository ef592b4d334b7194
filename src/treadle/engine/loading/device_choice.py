"""TEMPORARY."""

from treadle.engine.loading.placement import candidates, fit

__all__ = ["candidates", "fit"]
