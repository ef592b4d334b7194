"""Decides what each step computes. It deals in integers only, and has no model and no clock."""

from treadle.scheduling.batch import Batch, Limits, Row
from treadle.scheduling.scheduler import Scheduler, SchedulerStats

__all__ = ["Batch", "Limits", "Row", "Scheduler", "SchedulerStats"]
