"""Headless Chromium on the server's page, and replies that a test feeds to it piece by piece."""

import json
import shutil
from contextlib import contextmanager

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

# The first has no windows to draw, and loads a page in half the time.
NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TIMEOUT_MS = 60_000
STARTED = "#toggle-engine[aria-pressed]"  # the last part to start
# Playwright's own interception can only answer all at once.
SCRIPTED_FETCH = """() => {
  const realFetch = window.fetch;
  window.asked = [];
  window.fetch = async (path, options) => {
    if (!path.endsWith("completions")) return realFetch(path, options);
    asked.push(JSON.parse(options.body));
    window.signal = options.signal;
    return new Response(new ReadableStream({ start(stream) {
      window.stream = stream;
      options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
    }}));
  };
}"""


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if not path:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=OFFLINE)


@contextmanager
def tab(browser, url, key=None, starts=True, **options):
    """Fails if the page throws, breaks its security policy, or asks another host for anything."""
    faults = []
    with browser.new_context(reduced_motion="reduce", **options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        if key:
            store = f"sessionStorage['treadle.key'] = JSON.stringify({key!r})"
            context.add_init_script(f"if (location.host) {store}")  # a blank tab has no storage
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        context.on("request", lambda r: r.url.startswith((url, "data:")) or faults.append(r))
        page = context.new_page()
        if starts:
            _visit(page, url)
        yield page
    assert not faults, faults


@contextmanager
def second_tab(page):
    with page.context.new_page() as other:
        _visit(other, page.url)
        yield other


def start_afresh(page, url):
    """As on a first visit."""
    page.unroute_all(behavior="ignoreErrors")
    page.goto(f"{url}/health")
    page.evaluate(
        """() => new Promise((resolve) => {
          localStorage.clear();
          sessionStorage.clear();
          indexedDB.deleteDatabase("treadle").onsuccess = resolve;
        }).then(() => {})"""
    )
    _visit(page, url)


def _visit(page, url):
    page.goto(url)
    page.wait_for_selector(STARTED)


def wait_until_saved(page):
    page.evaluate("async () => (await import('./page/library.js')).inTurn(() => {})")


def reload(page):
    wait_until_saved(page)
    page.reload()
    page.wait_for_selector(STARTED)


def say(page, text):
    page.fill("#draft", text)
    page.press("#draft", "Enter")


def configure(page, **fields):
    page.click("#open-settings")
    for name, value in fields.items():
        choose = page.select_option if name == "theme" else page.fill
        choose(f"#settings [name={name}]", str(value))
    with page.expect_response("**/v1/models"):
        page.click("#settings button")


def event(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n"


class Script:
    """Stands in for /v1/chat/completions, for what a random model cannot be made to say."""

    def __init__(self, page):
        self.page = page
        page.evaluate(SCRIPTED_FETCH)

    @property
    def requests(self):
        return self.page.evaluate("asked")

    def write(self, text, piece=None):
        """Sends text as it is, in pieces of so many bytes."""
        self.page.evaluate(
            """([text, piece]) => {
              const bytes = new TextEncoder().encode(text);
              piece ??= bytes.length;
              for (let at = 0; at < bytes.length; at += piece) {
                stream.enqueue(bytes.slice(at, at + piece));
              }
            }""",
            [text, piece],
        )

    def delta(self, **delta):
        self.write(event(choices=[{"delta": delta}]))

    def finish(self, reason="stop", **usage):
        ending = event(choices=[{"delta": {}, "finish_reason": reason}])
        self.write(ending + event(choices=[], usage=usage or None) + "data: [DONE]\n\n")
        self.page.wait_for_selector("article:last-child[aria-busy=false]")

    def hang_up(self):
        self.page.evaluate("stream.close()")

    def exchange(self, message, reply):
        say(self.page, message)
        self.page.wait_for_selector("article[aria-busy=true]")
        self.delta(content=reply)
        self.finish()
