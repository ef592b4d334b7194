import shutil

import pytest

from tests.support.tiny import tiny_llama


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_llama(folder)


@pytest.fixture
def model(saved_llama):
    """A tiny Transformers Llama."""
    return saved_llama[1]


@pytest.fixture
def folder(saved_llama, tmp_path):
    """A copy of `model`'s folder, to edit freely."""
    return shutil.copytree(saved_llama[0], tmp_path / "llama")
