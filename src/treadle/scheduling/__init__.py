"""Decides what each step computes. It deals in integers only, and has no model and no clock."""

from treadle.scheduling.batch import (
    Batch,
    CopyPage,
    CopyState,
    Finished,
    Row,
    SwapIn,
    SwapOut,
    TrimPool,
)
from treadle.scheduling.limits import CacheGroup, Limits
from treadle.scheduling.scheduler import Scheduler

__all__ = [
    "Batch",
    "CacheGroup",
    "CopyPage",
    "CopyState",
    "Finished",
    "Limits",
    "Row",
    "Scheduler",
    "SwapIn",
    "SwapOut",
    "TrimPool",
]
