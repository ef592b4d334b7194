"""An option is declared once. Python, the flags, HTTP, batch files and the manual all follow."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

import treadle
from treadle.cli.dispatch import commands, dispatch
from treadle.options import declared
from treadle.options.loading import LoadOptions
from treadle.server import ServerSettings, create_app

ROOT = Path(__file__).parents[1]
GENERATION, LOADING = declared(treadle.GenerationOptions), declared(LoadOptions)


def bounded(options):
    return [each for each in options.values() if each.low > -math.inf or each.choices]


def beyond(option):
    """A value of the right type that the option does not accept."""
    if option.choices:
        return "neither"
    return option.types[0](option.high + 1 if option.high < math.inf else option.low - 2)


def flag(name):
    return "--" + name.replace("_", "-")


def refusal(call, *arguments, **options):
    with pytest.raises(treadle.InputError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def client_of(folder):
    app = create_app(ServerSettings(sources=(str(folder),), load_options={"threads": 1}))
    return TestClient(app, base_url="http://localhost")


def http_refusal(client, **options):
    response = client.post("/v1/completions", json={"prompt": "a", **options})
    assert response.status_code == 400
    return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def model(tiny):
    with treadle.load(tiny.folder, threads=1) as model:
        yield model


def test_every_generation_option_has_one_error_everywhere(tiny, model, capsys):
    with client_of(tiny.folder) as client:
        for option in bounded(GENERATION):
            name, value = option.name, beyond(option)
            error = refusal(model.generate, "a", **{name: value})
            assert error.startswith(f"{name} must be ")
            if option.flags != ():
                assert dispatch(["run", "-m", str(tiny.folder), "a", f"{flag(name)}={value}"]) == 1
                assert capsys.readouterr().err.endswith(f"treadle: {error}\n")
            if option.http and name != "top_k":  # which also takes other servers' -1
                assert http_refusal(client, **{name: value}) == error


def test_every_load_option_has_one_error_in_python_and_as_a_flag(capsys):
    for option in bounded(LOADING):
        name, value = option.name, beyond(option)
        error = refusal(treadle.load, "absent", **{name: value})
        assert error.startswith(f"{name} must be ")
        if option.flags != ():
            assert dispatch(["bench", "-m", "./absent", f"{flag(name)}={value}"]) == 1
            assert capsys.readouterr().err == f"treadle: {error}\n"


REDECLARED = """
import contextlib, io, json, sys
from typing import Annotated
from treadle.options import Option
from treadle.options.generation import GenerationOptions

GenerationOptions.__annotations__["min_p"] = Annotated[
    float | None, Option("Declared anew.", default=0.0, low=0, high=0.25)
]

import treadle
from tests.test_options import client_of, dispatch, http_refusal, refusal

folder, rows, output = sys.argv[1:]
with treadle.load(folder) as model, client_of(folder) as client:
    print(refusal(model.generate, "a", min_p=0.5))
    print(http_refusal(client, min_p=0.5))
with contextlib.redirect_stderr(io.StringIO()) as said:
    dispatch(["run", "-m", folder, "a", "--min-p", "0.5"])
print(said.getvalue().splitlines()[-1].removeprefix("treadle: "))
dispatch(["batch", "-m", folder, rows, "-o", output])
print(json.load(open(output))["error"])
dispatch(["run", "--help"])
"""


def test_a_change_to_the_one_declaration_reaches_every_interface(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "min_p": 0.5}')
    line = [sys.executable, "-c", REDECLARED, tiny.folder, tmp_path / "in.jsonl", tmp_path / "out"]
    done = subprocess.run(
        line, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[:4] == ["min_p must be a number from 0 to 0.25, not 0.5"] * 4
    assert re.search(r"--min-p X +Declared anew\.", done.stdout)


@pytest.mark.parametrize(
    ("command", "options"), [("run", {**GENERATION, **LOADING}), ("serve", LOADING)]
)
def test_an_option_is_a_flag_unless_it_says_otherwise(command, options):
    flags = {spelling for each in commands.commands[command].params for spelling in each.opts}
    assert {flag(name) for name, option in options.items() if option.flags is None} <= flags


def test_numpy_scalars_pass_as_plain_values():
    given = {"mmap": np.True_, "threads": np.int8(2), "swap_mib": np.float32(0.5)}
    read = vars(LoadOptions.read(given))
    assert [(type(read[name]), read[name]) for name in given] == [
        (bool, True),
        (int, 2),
        (float, 0.5),
    ]


@pytest.mark.parametrize("value", [math.inf, math.nan, True, "1", 10**400])
def test_an_unbounded_number_must_still_be_a_finite_number(value):
    assert "a number of at least 0" in refusal(treadle.load, "absent", previous_pool_mib=value)


def test_the_manual_states_the_declared_defaults():
    options, compared = {**GENERATION, **LOADING}, {}
    for page in ("python", "scheduling", "caching", "gpu", "parallel"):
        text = (ROOT / "docs" / f"{page}.md").read_text("utf-8")
        rows = r'^\| ((?:`\w+`(?:, )?)+) \| `?([\d.]+|true|false|"\w+")`? \|'
        for names, shown in re.findall(rows, text, re.MULTILINE):
            for name in options.keys() & re.findall(r"\w+", names):
                default = options[name].default
                default = str(default) if name == "kv_type" else default
                compared[page, name] = json.loads(shown) == default
    assert len(compared) > 20
    assert [place for place, is_same in compared.items() if not is_same] == []
