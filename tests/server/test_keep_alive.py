"""`keep_alive` is read as Ollama reads it."""

import math

import pytest

import treadle
from treadle.server import ServerSettings
from treadle.server.keep_alive import keep_alive_seconds

SECONDS = {"5m": 300, "1h30m": 5400, "1.5h": 5400, "250ms": 0.25, "2m3s": 123, "+.5s": 0.5}
SECONDS |= {"0": 0, "0s": 0, "-0s": 0, "10": 10, 7: 7, 0.5: 0.5, "5000µs": 0.005}
SECONDS |= dict.fromkeys((-1, "-1", "-1m", -0.1, 10**400, 1e300, "9999999h"), math.inf)


@pytest.mark.parametrize("given", SECONDS, ids=lambda given: f"{given!r:.12}")
def test_durations(given):
    assert keep_alive_seconds(given) == pytest.approx(SECONDS[given])


@pytest.mark.parametrize("given", ["", "m", "5d", "5 m", "1h30", "nan", "1" * 99, math.nan, [], {}])
def test_anything_else_is_refused(given):
    with pytest.raises(ValueError, match="such as 5m"):
        keep_alive_seconds(given)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"on_demand": True, "keep_alive": "soon"}, "keep_alive is 'soon'"),
        ({"sources": ("a",), "keep_alive": "1m"}, "--keep-alive needs --on-demand"),
        ({"sources": ("a",), "memory_budget_mib": 9}, "--memory-budget-mib needs --on-demand"),
        ({"on_demand": True, "watch": True}, "watch is only for a model given with -m"),
        ({"on_demand": True, "load_options": {"chat_template": "chatml"}}, "chat_template is only"),
        ({"on_demand": True, "load_options": {"speculate": "small"}}, "speculate is only"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, words):
    with pytest.raises(treadle.InputError, match=words):
        ServerSettings(**{"sources": ()} | settings)
