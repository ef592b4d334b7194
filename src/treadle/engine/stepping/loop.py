"""TEMPORARY."""

from treadle.engine.engine import EngineThread as Engine

__all__ = ["Engine"]
