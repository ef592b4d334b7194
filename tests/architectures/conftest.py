import pytest

MARKER = "large_download"


def pytest_configure(config):
    config.addinivalue_line("markers", f"{MARKER}: downloads gigabytes; run with -m {MARKER}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if MARKER not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(MARKER)])
        items[:] = [item for item in items if not item.get_closest_marker(MARKER)]
