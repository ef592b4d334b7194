"""TEMPORARY."""

# ruff: noqa
from treadle.server.thread_pools import offload_if_large as unless_small
