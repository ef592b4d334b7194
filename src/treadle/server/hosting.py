"""TEMPORARY."""

# ruff: noqa
from treadle.server.registry import ModelRegistry as Host
