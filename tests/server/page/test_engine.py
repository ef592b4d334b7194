"""The engine's panel, fed with chosen views. test_chat.py watches it follow the real engine."""

from dataclasses import asdict

from tests.support.browser import expect
from treadle.engine import view
from treadle.engine.view import CACHED, FREE, SHARED

BUSY = view.EngineView(
    time=1.0,
    pool=view.PoolView(
        pages=300_000,
        page_size=16,
        owned=12,
        shared=4,
        cached=5,
        free=299_979,
        cells=(SHARED, 7, 8, 7, CACHED, FREE),
        stride=4,
    ),
    running=(
        view.RequestView(
            id=7,
            phase="decode",
            prompt_tokens=100,
            cached_tokens=0,
            computed_tokens=119,
            generated_tokens=20,
            pages=12,
        ),
    ),
    waiting=3,
    steps=(
        view.StepView(id=1, requests=1, prefill_tokens=0, decode_tokens=1, rows=((7, 1),)),
        view.StepView(id=2, requests=2, prefill_tokens=9, decode_tokens=1, rows=((7, 1), (8, 9))),
    ),
)


def looks(page, selector):
    return page.eval_on_selector_all(
        selector, "nodes => nodes.map((node) => getComputedStyle(node).background)"
    )


def test_a_request_has_one_colour_and_shared_and_cached_pages_are_marked(page):
    page.route("**/engine/view*", lambda route: route.fulfill(json=asdict(BUSY)))
    expect(page.locator("#queue")).to_have_text("1 running, 3 waiting")
    shared, seven, eight, seven_again, cached, free = looks(page, "#pool i")
    assert len({shared, seven, eight, cached, free}) == 5
    assert seven == seven_again
    assert looks(page, "#steps i") == [seven, seven, eight]
    assert looks(page, "#requests i") == [seven]
    assert looks(page, ".legend :is(.shared, .cached)") == [shared, cached]
    expect(page.locator(".legend b")).to_have_text(["12", "4", "5", "299,979"])
    expect(page.locator("#pool i").nth(2)).to_have_attribute("title", "Page 8: request 8")
    expect(page.locator("#pool-scale")).to_contain_text("One page in 4")
    expect(page.locator("#steps .prefill")).to_have_attribute(
        "title", "Step 2: 2 requests, 1 decode + 9 prefill"
    )

    with page.expect_request("**/engine/view?model=vision"):
        page.select_option("#model", "vision")


def test_throughput_across_missed_steps_and_a_model_swap(used_page):
    def seen(time, ids, decode, prefill=0):
        steps = [{"id": i, "decode_tokens": decode, "prefill_tokens": prefill} for i in ids]
        return {"time": time, "steps": steps}

    views = [
        seen(10, range(1, 6), 4),
        seen(12, range(1, 11), 4, 10),  # 5 new steps in 2 s
        seen(14, range(101, 111), 2),  # 100 more, of which 10 are listed
        seen(15, range(1, 3), 1),  # a new version of the model
        seen(16, range(1, 6), 1),
    ]
    rates = used_page.evaluate(
        """async (views) => {
          const throughput = new (await import("./page/throughput.js")).Throughput();
          views.forEach((view) => throughput.add(view));
          return [throughput.decode, throughput.prefill];
        }""",
        views,
    )
    assert rates == [[20 / 2, 220 / 4, 3], [50 / 2, 50 / 4, 0]]


def test_a_closed_panel_asks_for_nothing(page):
    page.click("#toggle-engine")
    page.add_init_script(
        """const realFetch = fetch;
        window.paths = [];
        window.fetch = (path, options) => (paths.push(path), realFetch(path, options));"""
    )
    page.reload()
    expect(page.locator("#toggle-engine")).to_have_attribute("aria-pressed", "false")
    assert page.evaluate("paths") == ["v1/models"]
    page.click("#toggle-engine")
    assert page.evaluate("paths")[1] == "engine/view?model=llama"
