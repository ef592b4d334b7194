import os

import pytest

from tests.support.commands import treadle_command
from treadle.cli.records import json_line


def test_the_version_is_the_installed_one(tmp_path):
    (tmp_path / "treadle-9.8.dist-info").mkdir()
    (tmp_path / "treadle-9.8.dist-info" / "METADATA").write_text("Name: treadle\nVersion: 9.8\n")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert treadle_command("--version", env=env).stdout == "treadle 9.8\n"
    assert treadle_command("--version").stdout.startswith("treadle ")


@pytest.mark.parametrize(("command", "word"), [([], "compare"), (["batch"], "INPUT")])
def test_short_help(command, word):
    assert word in treadle_command(*command, "-h").stdout


def test_numbers_that_json_lacks_become_null():
    record = {"a": [float("-inf"), 0.5], "é": float("nan"), "text": "NaN"}
    assert json_line(record) == '{"a": [null, 0.5], "é": null, "text": "NaN"}'
