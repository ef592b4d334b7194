"""TEMPORARY."""

# ruff: noqa
from treadle.server.protocols.openai_batch import translate
