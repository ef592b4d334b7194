"""TEMPORARY."""

# ruff: noqa
from treadle.server.api import wait_for_disconnect as departure
from treadle.server.middleware import BodyBudgetMiddleware as BodyBudget
