import ast
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import treadle
from tests.support import public_names
from tests.support.commands import user


@pytest.fixture(scope="module")
def current():
    return public_names.current()


def broken(current):
    return [
        f"{name} was: {fact}; " + (f"is now: {current[name]}" if name in current else "is gone")
        for name, fact in public_names.pinned().items()
        if current.get(name) != fact
    ]


def test_every_public_name_works_as_it_did(current):
    if faults := broken(current):
        pytest.fail("\n".join(["Users rely on these, so put them back:", *faults]), pytrace=False)


def test_every_name_that_the_manual_shows_is_pinned(current):
    if new := current.keys() - public_names.pinned().keys():
        advice = "The manual shows these, so pin them: python -m tests.support.public_names"
        pytest.fail("\n".join([advice, *sorted(new)]), pytrace=False)


def test_a_name_that_no_page_shows_is_free(monkeypatch, current):
    monkeypatch.setattr(treadle.Session, "unmentioned", lambda self: None, raising=False)
    assert public_names.current() == current


def test_a_change_is_noticed(monkeypatch):
    monkeypatch.delattr(treadle.Session, "fork")
    monkeypatch.setattr(treadle.Session, "save", lambda self, *, path=None: None)
    assert broken(public_names.current()) == [
        "treadle.Session.fork was: function; is gone",
        "treadle.Session.save(path) was: place 1 or by name, required; "
        "is now: by name, default None",
    ]


def test_type_checkers_see_what_programs_get():
    tree = ast.parse(Path(treadle.__file__).read_text("utf-8"))
    [typed] = [node.body for node in tree.body if isinstance(node, ast.If)]
    homes = {alias.name: node.module for node in typed for alias in node.names}
    assert sorted(homes) == dir(treadle)
    assert set(treadle.__all__) <= set(dir(treadle))
    for name, home in homes.items():
        assert getattr(treadle, name) is getattr(sys.modules[home], name)
    assert not hasattr(treadle, "no_such_name")


def test_public_modules_need_no_import_of_their_own():
    names = {path.split(".")[1] for path in public_names.MODULES if "." in path}
    assert "server" in names
    assert names <= set(dir(treadle))
    script = "import treadle; treadle.server.create_app"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_plain_run_imports_only_what_it_uses(tiny):
    script = (
        "import sys, treadle\n"
        "assert 'numpy' not in sys.modules\n"
        f"treadle.load({str(tiny.folder)!r}, threads=1).chat([{user('Hi')}], max_new_tokens=2)\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300).split()
    unused = "conversion images ops extending backends.torch backends.split architectures.vision"
    for name in (
        "view",
        "manager",
        "async_stream",
        "session",
        "saving",
        "multimodal",
        "speculation.draft_model",
        "speculation.prediction",
    ):
        unused += f" engine.{name}"
    assert all(find_spec(f"treadle.{name}") for name in unused.split())
    assert [name for name in unused.split() if f"treadle.{name}" in loaded] == []
