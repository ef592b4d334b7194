import inspect
from dataclasses import fields
from pathlib import Path

import treadle
from treadle.engine.loading.setup import Setup


def test_the_python_page_names_every_option():
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8")
    names = {field.name for field in fields(Setup)} | set(treadle.GenerationOptions.__annotations__)
    names |= inspect.signature(treadle.load).parameters.keys() - {"source", "options"}
    assert [name for name in names if f"`{name}`" not in page] == []
