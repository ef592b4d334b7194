import threading
from functools import cache

import pytest

from tests.support.features import BUILDERS
from treadle.backends.cpu import CpuBackend


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Gives the folder of a small model of a kind."""

    @cache
    def build(kind, seed=0):
        folder = tmp_path_factory.mktemp(kind)
        BUILDERS[kind](folder, seed=seed)
        return folder

    return build


@pytest.fixture(params=BUILDERS)
def folder(request, small):
    return small(request.param)


@pytest.fixture
def computed(monkeypatch):
    """The rows of every step that runs."""
    rows, forward = [], CpuBackend.forward

    def recording(backend, batch, *arguments):
        rows.extend(batch.rows)
        return forward(backend, batch, *arguments)

    monkeypatch.setattr(CpuBackend, "forward", recording)
    return rows


@pytest.fixture
def permits(monkeypatch):
    """Each step waits for a permit, so that tests do not race the engine."""
    semaphore, forward = threading.Semaphore(0), CpuBackend.forward

    def gated(*args):
        assert semaphore.acquire(timeout=60)
        return forward(*args)

    monkeypatch.setattr(CpuBackend, "forward", gated)
    yield semaphore
    semaphore.release(10**4)
