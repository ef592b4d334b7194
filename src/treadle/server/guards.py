"""TEMPORARY."""

# ruff: noqa
from treadle.server.middleware import AccessControlMiddleware as Guards, is_loopback
