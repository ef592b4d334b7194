"""TEMPORARY."""

# ruff: noqa
from treadle.server.api_error import ApiError, as_api_error, failed_reply
