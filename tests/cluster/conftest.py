import pytest

from tests.support.cluster import running_cluster


@pytest.fixture(scope="session")
def cluster():
    pytest.importorskip("ray", reason="needs the ray extra")
    with running_cluster() as running:
        yield running
