import pytest

from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.server import Server
from tests.support.tiny import tiny_llama


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Wants a key, and serves `llama`, which has room to go on and on, `vision` and `short`."""
    llama, vision = tmp_path_factory.mktemp("llama"), tmp_path_factory.mktemp("vision")
    tiny_llama(llama, max_position_embeddings=2**17)
    tiny_qwen3_5(vision, vision=True)
    flags = ["-m", llama, "--name", "llama", "-m", vision, "--name", "vision"]
    tiny_llama(short := tmp_path_factory.mktemp("short"), max_position_embeddings=256)
    flags += ["-m", short, "--name", "short"]
    with Server(*flags, key="sesame") as server:
        yield server


@pytest.fixture(scope="module")  # Playwright runs an event loop, which other tests must not meet
def browser():
    from tests.support.browser import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")  # a new one takes seconds
def shared_tab(browser, server):
    from tests.support.browser import tab

    with tab(browser, server.url, server.key, starts=False) as page:
        yield page


@pytest.fixture
def used_page(shared_tab, server):
    """The page as the last test left it, for a test that only calls its modules or reads it."""
    from tests.support.browser import start_afresh

    if shared_tab.url == "about:blank":
        start_afresh(shared_tab, server.url)
    return shared_tab


@pytest.fixture(scope="module")
def changed():
    """Holds the shared tab while it may differ from a first visit by more than conversations."""
    return set()


@pytest.fixture
def page(shared_tab, server, changed):
    """As on a first visit, for a test that may change anything."""
    from tests.support.browser import start_afresh

    start_afresh(shared_tab, server.url)
    changed.add(shared_tab)
    return shared_tab


@pytest.fixture
def chat(used_page, server, changed):
    """A new chat, for a test that only holds a scripted conversation. Neighbours share a load."""
    from tests.support.browser import start_afresh

    if used_page in changed:
        start_afresh(used_page, server.url)
        changed.clear()
    else:
        used_page.click("#new-chat")
        used_page.wait_for_selector("#welcome")
    return used_page
