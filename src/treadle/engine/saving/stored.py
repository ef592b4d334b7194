"""TEMPORARY."""

from treadle.engine.kv_transfer import HostKV as Stored
from treadle.engine.kv_transfer import Segment

__all__ = ["Segment", "Stored"]
