import threading

import pytest

from tests.support.features import BUILDERS, small_models
from treadle.backends.cpu import CpuBackend


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return small_models(tmp_path_factory)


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
