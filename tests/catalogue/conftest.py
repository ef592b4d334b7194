import pytest

import treadle
from tests.checkpoints.conftest import hub  # noqa: F401
from tests.support.stores import Home
from treadle.cli.dispatch import dispatch


@pytest.fixture(autouse=True)
def home(hub, tmp_path, monkeypatch):  # noqa: F811
    """Empty stores and caches, and a mock hub."""
    home = Home(tmp_path / "home")
    monkeypatch.setenv("HOME", str(home.path))
    monkeypatch.setenv("OLLAMA_MODELS", str(home.ollama))
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "own"))
    return home


@pytest.fixture(scope="session")
def ggufs(tiny, tmp_path_factory):
    """The tiny Llama's files, by type."""
    folder = tmp_path_factory.mktemp("ggufs")
    return {
        kind: treadle.convert(tiny.folder, folder / f"m-{kind}.gguf", kind, threads=1)
        for kind in ("F16", "Q8_0", "Q4_0")
    }


@pytest.fixture
def gguf_repo(hub, ggufs):  # noqa: F811
    """The mock hub, holding those files."""
    hub.files = {path.name: path.read_bytes() for path in ggufs.values()}
    return hub


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and returns its output and errors."""

    def run(*arguments, status=0):
        capsys.readouterr()
        ended, printed = dispatch(list(arguments)), capsys.readouterr()
        assert ended == status, printed.err
        return printed

    return run
