"""TEMPORARY."""

from treadle.engine.request import RequestOptions

__all__ = ["RequestOptions"]
