import os
import subprocess
import sys

import pytest

from tests.support.commands import treadle_command
from treadle.cli.dispatch import commands, dispatch
from treadle.cli.terminal import json_line


def test_the_version_is_the_installed_one(tmp_path):
    (tmp_path / "treadle-9.8.dist-info").mkdir()
    (tmp_path / "treadle-9.8.dist-info" / "METADATA").write_text("Name: treadle\nVersion: 9.8\n")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert treadle_command("--version", env=env).stdout == "treadle 9.8\n"
    assert treadle_command("--version").stdout.startswith("treadle ")


@pytest.mark.parametrize("name", commands.commands)
def test_help_spells_out_every_flag(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert dispatch([]) == 0
    assert f"\n  {name} " in capsys.readouterr().out
    assert dispatch([name, "-h"]) == 0
    words = capsys.readouterr().out.replace("[no-]", "").split()
    flags = {flag for each in commands.commands[name].params for flag in each.opts}
    assert {flag for flag in flags if flag.startswith("--")} <= set(words)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("rn hi", "Did you mean 'run'?"),
        ("run hi --temp 0", "Did you mean --temperature?"),
        ("run hi -n 5", "Did you mean --max-new-tokens?"),
        ("run hi --max-tokens 5", "Did you mean --max-new-tokens?"),
        ("convert -m x --quantize q8_0 -o y", "Did you mean --type?"),
        ("inspect --quantize q8_0", "See `treadle inspect --help`."),
        ("run hi --runs 0", "x>=1"),
        ("run hi -m", "'-m' requires an argument"),
        ("chat gpt2", "A model goes after -m. See `treadle chat --help`."),
        ("convert --type f16 -o x", "--model"),
    ],
)
def test_a_slip_gets_advice(line, advice, capsys):
    assert dispatch(line.split()) == 2
    [said] = capsys.readouterr().err.splitlines()
    assert advice in said


def test_flags_win_over_variables_and_switches_have_three_states(monkeypatch):
    for name, value in {"THREADS": "3", "CONTEXT": "5", "PREFIX_CACHE": "0", "WATCH": "1"}.items():
        monkeypatch.setenv(f"TREADLE_{name}", value)
    line = ["--context", "7", "--no-mmap", "--overlap"]
    values = commands.commands["serve"].make_context("serve", line).params
    expected = {"threads": 3, "context": 7, "prefix_cache": False, "watch": True}
    expected |= {"mmap": False, "overlap": True, "warmup": None, "static": False}
    assert {name: values[name] for name in expected} == expected


def started_with(code, *arguments):
    code += "\nimport runpy; runpy.run_module('treadle', run_name='__main__')"
    line = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300)


def test_run_imports_nothing_heavy_that_it_does_not_use(tiny):
    heavy = ["pydantic", "rich", "fastapi", "torch", "PIL", "huggingface_hub", "gguf"]
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy}))"
    done = started_with(code, "run", "-m", tiny.folder, "Hi")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("command", "module"), [("chat", "numpy"), ("serve", "fastapi")])
def test_ctrl_c_during_an_import_is_quiet(command, module, tmp_path):
    code = f"""import signal, sys
def interrupt(event, details):
    if event == "import" and details[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)"""
    done = started_with(code, command, "-m", tmp_path / "absent")
    assert (done.returncode, done.stderr.strip()) == (130, "")


def test_numbers_that_json_lacks_become_null():
    record = {"a": [float("-inf"), 0.5], "é": float("nan"), "text": "NaN"}
    assert json_line(record) == '{"a": [null, 0.5], "é": null, "text": "NaN"}'
