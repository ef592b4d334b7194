"""Decides what each step computes. It deals in integers only, and has no model and no clock."""

from treadle.scheduling.batch import Batch, CopyPage, CopyState, Finished, Row, SwapIn, SwapOut
from treadle.scheduling.limits import Limits
from treadle.scheduling.scheduler import Scheduler

__all__ = [
    "Batch",
    "CopyPage",
    "CopyState",
    "Finished",
    "Limits",
    "Row",
    "Scheduler",
    "SwapIn",
    "SwapOut",
]
