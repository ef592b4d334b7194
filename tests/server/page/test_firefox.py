"""The main flows once more, in the other engine that people use."""

import json

import pytest

from tests.support.browser import SCRIPTED_FETCH, STARTED, event
from tests.support.firefox import ENTER, ESCAPE, firefox

pytestmark = pytest.mark.extended
IDLE = "document.querySelector('article:last-child[aria-busy=false]') && true"
SAVED = "(await import('./page/library.js')).inTurn(() => {})"


def test_the_main_flows(server, tmp_path):
    def visit():
        tab.visit(f"{server.url}/health")
        tab.visit(server.url)
        tab.wait_for(f"document.querySelector({STARTED!r}) && true")

    def stream(text):
        chunk = json.dumps(event(choices=[{"delta": {"content": text}}]))
        tab.evaluate(f"stream.enqueue(new TextEncoder().encode({chunk}))")

    with firefox(tmp_path) as tab:
        size = {"width": 1200, "height": 600}
        tab.call("browsingContext.setViewport", context=tab.context, viewport=size)
        visit()
        tab.click("#open-settings")
        for name, keys in {"key": server.key, "max_tokens": "5", "top_p": "1.5" + ESCAPE}.items():
            tab.click(f"[name={name}]")
            tab.type(keys)
        tab.wait_for("model.value === 'llama'")
        tab.click("#draft")
        tab.type("Hello" + ENTER)
        tab.wait_for(IDLE)
        assert "5 tokens" in tab.evaluate("document.querySelector('.facts').textContent")

        tab.evaluate(f"({SCRIPTED_FETCH})()")
        tab.type("More")
        tab.click("#send", times=2)
        assert tab.evaluate("[asked.length, signal.aborted, 'top_p' in asked[0]]") == [1, 0, 0]
        stream("a __b__ c\n\n```python\nif x: pass\n```\n" + "line\n\n" * 60)
        tab.wait_for_texts(".reply :is(strong, .keyword)", ["b", "if", "pass"])
        tab.wait_for("scroller.scrollTop > scroller.scrollHeight - scroller.clientHeight - 2")
        select = "getSelection().selectAllChildren(document.querySelector('.mark').parentNode)"
        assert tab.evaluate(f"{select}, getSelection().toString()") == "a __b__ c"
        tab.click("#stop")
        tab.wait_for(IDLE)
        assert tab.evaluate("document.activeElement.id") == "draft"

        tab.click("article:last-child .edit")
        tab.type("!" + ENTER)
        stream("Other")
        tab.wait_for_texts("article:last-child .reply", ["Other"])
        tab.type(ESCAPE)
        tab.wait_for(IDLE)
        tab.evaluate(SAVED)

        visit()
        tab.click("#search")
        tab.type("PASS")
        tab.wait_for("document.querySelector('#conversations small') && true")
        tab.click("#conversations a")
        tab.wait_for_texts(".message", ["Hello", "More!"])
        tab.click("article:last-child [aria-label='Previous message']")
        tab.wait_for_texts(".message", ["Hello", "More"])
        tab.click("#conversations button")
        tab.type("Renamed" + ENTER)
        tab.wait_for_texts("#conversations a span", ["Renamed"])
