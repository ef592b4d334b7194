import pytest

from tests.support.jobs import Jobs


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch, capsys):
    return Jobs(tiny.folder, tmp_path, monkeypatch, capsys)
