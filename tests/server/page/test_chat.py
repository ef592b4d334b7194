import re

from tests.support.browser import Script, configure, event, expect, reload, say, tab
from tests.support.commands import user
from tests.support.pictures import data_url, encoded, noise

COMPLETIONS = "**/v1/chat/completions"
PICTURE = noise(64, 64)
PNG = {"name": "noise.png", "mimeType": "image/png", "buffer": encoded(PICTURE)}
CLIPBOARD = ["clipboard-read", "clipboard-write"]
MAY_LEAVE = "dispatchEvent(new Event('beforeunload', { cancelable: true }))"
SMALL_TARGETS = """() => [...document.querySelectorAll("button, input, select, textarea, nav a")]
  .filter((node) => node.checkVisibility() && Math.min(node.offsetWidth, node.offsetHeight) < 44)
  .map((node) => node.outerHTML)"""


def sent(page, text):
    """Says something to the real server, and gives the request once the reply has ended."""
    with page.expect_request(COMPLETIONS) as request:
        say(page, text)
    expect(page.locator("#send")).to_be_visible()
    return request.value.post_data_json


def copied(page, label):
    button = page.get_by_label(label).last
    button.evaluate(  # the word shows only for a moment
        """(button) => new MutationObserver(() => (button.dataset.said ??= button.textContent))
          .observe(button, { childList: true, subtree: true })"""
    )
    button.click()
    expect(button).to_have_attribute("data-said", "Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_markup_stays_text_and_code_is_copied_as_it_is(chat):
    markup = '<img src="x"><b>bold</b>&amp;'
    code = f"if a:  # {markup}\n\n\treturn '*b*'"
    chat.context.grant_permissions(CLIPBOARD)
    Script(chat).exchange(markup, f"{markup}\n```python\n{code}\n```")
    expect(chat.locator(".message")).to_have_text(markup)
    expect(chat.locator(".reply > p")).to_have_text(markup.replace("&amp;", "&"))
    expect(chat.locator("article :is(img, b)")).to_have_count(0)
    expect(chat.locator(".code .keyword")).to_have_text(["if", "return"])
    assert copied(chat, "Copy code") == code

    chat.evaluate("navigator.clipboard.writeText = undefined")  # as over plain HTTP
    assert copied(chat, "Copy reply").startswith(markup)
    chat.evaluate("delete navigator.clipboard.writeText")


def test_a_reply_is_drawn_as_commonmark_and_copied_exactly(chat):
    line = r"Call __init__ with w*h*d from C:\Users\me\.ssh now"
    code = "if a:\n    b  =  1\n\nc"
    text = f"{line}\n\n    if a:\n        b  =  1\n\n    c\n"
    chat.context.grant_permissions(CLIPBOARD)
    Script(chat).exchange("Show me", text)
    expect(chat.locator(".reply :is(strong, em)")).to_have_text(["init", "h"])
    marks = chat.locator(".mark").evaluate_all("(marks) => marks.map((m) => m.offsetWidth)")
    assert marks == [0] * 5
    assert copied(chat, "Copy reply") == text
    assert copied(chat, "Copy code") == code
    chat.locator(".reply p").evaluate("(p) => getSelection().selectAllChildren(p)")
    chat.keyboard.press("Control+C")
    assert chat.evaluate("navigator.clipboard.readText()").strip() == line


def test_regenerating_and_editing_keep_the_earlier_versions(chat):
    script, shown = Script(chat), chat.locator(".message, .reply")
    script.exchange("One", "First")
    script.exchange("Two", "Second")
    chat.locator(".again").last.click()
    script.delta(content="Other")
    expect(shown).to_have_text(["One", "First", "Two", "Other"])
    chat.click("#stop")
    expect(chat.locator("footer .versions").last).to_have_text("2 / 2")
    chat.get_by_label("Previous reply").last.click()
    expect(shown).to_have_text(["One", "First", "Two", "Second"])

    chat.get_by_label("Edit message").first.click()
    assert chat.evaluate(MAY_LEAVE)
    chat.keyboard.type(" more")
    assert not chat.evaluate(MAY_LEAVE)
    chat.keyboard.press("Enter")
    script.write(event(error={"message": "refused"}))  # the edit is not lost
    expect(chat.get_by_label("Edited message")).to_have_value("One more")
    chat.click(".editor .primary")
    script.delta(content="Third")
    script.finish()
    expect(shown).to_have_text(["One more", "Third"])
    assert script.requests[-1]["messages"] == [user("One more")]

    reload(chat)
    expect(shown).to_have_text(["One more", "Third"])
    chat.get_by_label("Previous message").press("Enter")
    expect(shown).to_have_text(["One", "First", "Two", "Other"])
    expect(chat.get_by_label("Previous message").first).to_be_focused()
    chat.get_by_label("Previous reply").last.click()
    Script(chat).exchange("Three", "Last")
    history = [message["content"] for message in chat.evaluate("asked")[0]["messages"]]
    assert history == ["One", "First", "Two", "Second", "Three"]


def test_focus_returns_to_the_message_box_and_a_double_click_sends_once(chat):
    script, draft = Script(chat), chat.locator("#draft")
    draft.fill("Once")
    chat.dblclick("#send", delay=20)
    expect(draft).to_be_focused()
    assert len(script.requests) == 1
    assert not chat.evaluate("signal.aborted")
    script.delta(content="Going")
    expect(chat.get_by_role("group", name="You")).to_have_text("Once")
    expect(chat.get_by_role("group", name="llama")).to_have_text("Going")
    chat.fill("#search", "a")
    chat.keyboard.press("Escape")
    expect(chat.locator("#search")).to_have_value("")
    assert not chat.evaluate("signal.aborted")
    chat.press("#stop", "Enter")
    expect(chat.locator(".facts")).to_contain_text("Stopped")
    expect(draft).to_be_focused()

    chat.press(".again", "Enter")
    expect(draft).to_be_focused()
    chat.focus("#stop")
    script.finish()  # and the button goes from under the focus
    expect(draft).to_be_focused()
    chat.press("#new-chat", "Space")
    expect(chat.locator("#welcome")).to_be_visible()
    expect(draft).to_be_focused()


def test_the_view_follows_a_reply_until_one_scrolls_up(chat):
    def grow():
        lines = chat.locator(".reply p:not(.plain)")
        before = lines.count()
        script.delta(content="line\n\n" * 40)
        expect(lines).to_have_count(before + 40)

    script, end = Script(chat), chat.locator(".facts")
    say(chat, "Count")
    grow()
    expect(end).to_be_in_viewport()
    chat.fill("#draft", "The composer\ngrows\nover\nthe\nreply")
    chat.press("#draft", "x")
    grow()
    expect(end).to_be_in_viewport()

    top = chat.evaluate("scroller.scrollTop -= 10")
    grow()
    expect(chat.locator("#to-end")).to_be_visible()
    assert chat.evaluate("scroller.scrollTop") == top
    chat.press("#to-end", "Enter")
    expect(chat.locator("#draft")).to_be_focused()
    grow()
    expect(end).to_be_in_viewport()


def test_pasted_and_dropped_images_of_megabytes_are_kept(chat):
    chat.locator("#draft").evaluate(
        """(draft, bytes) => {
          const transfer = new DataTransfer();
          const parts = [new Uint8Array(bytes), new Uint8Array(2.5e6)];
          transfer.items.add(new File(parts, "padded.png", { type: "image/png" }));
          draft.dispatchEvent(new ClipboardEvent("paste", { clipboardData: transfer }));
          draft.dispatchEvent(new DragEvent("drop", { dataTransfer: transfer, bubbles: true }));
        }""",
        list(encoded(noise(4, 4))),
    )
    expect(chat.locator("#attachments img")).to_have_count(2)
    Script(chat).exchange("Look", "Seen")
    reload(chat)
    expect(chat.locator(".message, .reply")).to_have_text(["Look", "Seen"])
    expect(chat.locator(".message img")).to_have_count(2)
    assert chat.locator(".message img").last.evaluate("(img) => img.src.length") > 2.5e6 * 4 / 3


def test_a_chat_with_the_real_server_follows_the_settings(page, server):
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.01}
    sampling |= {"repetition_penalty": 1.1, "seed": 3, "max_tokens": 12}
    page.context.grant_permissions(CLIPBOARD)
    configure(page, system="Be brief.", **sampling)
    messages = [{"role": "system", "content": "Be brief."}, user("Hello")]
    request = sent(page, "Hello")
    assert request.items() >= (sampling | {"model": "llama", "messages": messages}).items()

    alone = {"model": "llama", "messages": messages, **sampling}
    reply = server.http.post("/v1/chat/completions", json=alone).json()["choices"][0]["message"]
    assert copied(page, "Copy reply") == reply["content"] != ""
    expect(page.locator(".facts")).to_have_text(re.compile("^Reached the token limit.* 12 tokens"))

    page.fill("#draft", "Half a thought")
    reload(page)  # keeps the conversation, the draft and the settings
    expect(page.locator("#draft")).to_have_value("Half a thought")
    expect(page.locator("#model")).to_have_value("llama")
    history = [*messages, {"role": "assistant", "content": reply["content"]}, user("Again")]
    assert sent(page, "Again") == request | {"messages": history}
    expect(page.locator(".facts").last).to_contain_text("prompt tokens cached")

    page.click("#new-chat")
    expect(page.locator("#welcome")).to_be_visible()
    assert sent(page, "Hello") == request


def test_stop_frees_the_engine_and_keeps_the_reply(page, server):
    endless = {"ignore_eos": True}
    page.route(COMPLETIONS, lambda r: r.continue_(post_data=r.request.post_data_json | endless))
    say(page, "Go on")
    expect(page.locator(".facts")).to_contain_text("tokens/s")
    expect(page.locator("#queue")).to_have_text("1 running, 0 waiting")
    expect(page.locator("#pool .owned").first).to_be_visible()
    expect(page.locator("#decode-rate b")).not_to_have_text("0")
    page.click("#stop")
    expect(page.locator(".facts")).to_contain_text("Stopped")
    expect(page.locator(".reply")).not_to_be_empty()
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#queue")).to_have_text("0 running, 0 waiting")
    expect(page.locator("#pool .owned")).to_have_count(0)
    expect(page.locator("#pool .cached").first).to_be_visible()


def test_a_refused_image_returns_to_the_composer_and_reaches_a_model_that_sees(page):
    configure(page, max_tokens=3, seed=1)
    page.set_input_files("#files", [PNG, PNG, PNG | {"name": "broken.png", "buffer": b"no"}])
    expect(page.locator("#notice")).to_have_text("broken.png cannot be read as an image.")
    page.get_by_label("Remove image").first.click()
    sent(page, "What is this?")
    expect(page.locator("#notice")).to_contain_text(re.compile("image|vision"))
    expect(page.locator("#draft")).to_have_value("What is this?")
    expect(page.locator("#attachments img")).to_have_count(1)
    expect(page.locator("article")).to_have_count(0)

    page.select_option("#model", "vision")
    request = sent(page, "What is this?")
    image = {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
    assert request["messages"] == [user([image, {"type": "text", "text": "What is this?"}])]
    expect(page.locator(".facts")).to_contain_text("3 tokens")
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 64)
    expect(page.locator("#notice")).to_be_hidden()


def test_the_api_key_is_asked_for_and_not_kept_for_good(browser, server):
    with tab(browser, server.url) as page:
        expect(page.locator("#notice")).to_contain_text("needs an API key")
        expect(page.locator("#engine-problem")).to_contain_text("needs an API key")
        configure(page, key="wrong")
        expect(page.locator("#notice")).to_contain_text("refused the API key")
        configure(page, key=server.key)
        expect(page.locator("#model")).to_have_value("llama")
        expect(page.locator("#notice")).to_be_hidden()
        assert server.key not in page.evaluate("JSON.stringify(localStorage)")


def test_a_stream_in_single_bytes_with_folded_reasoning_and_its_speed(page):
    script = Script(page)
    page.evaluate("() => { window.clock = 0; performance.now = () => clock; }")
    page.press("#draft", "Enter")  # nothing to send
    page.fill("#draft", "Two")
    page.press("#draft", "Shift+Enter")
    page.press("#draft", "x")
    page.press("#draft", "Enter")
    assert [request["messages"] for request in script.requests] == [[user("Two\nx")]]

    page.evaluate("clock = 250")
    script.write(": keep-alive\n\n")
    script.delta(reasoning_content="Let me *see*.")
    expect(page.locator("summary")).to_have_text("Reasoning…")
    expect(page.locator(".reasoning em")).to_be_hidden()
    page.click("summary")

    page.evaluate("clock = 2250")
    script.write(event(choices=[{"delta": {"content": "naïve 🧵"}}]), piece=1)
    expect(page.locator(".reply p:not(.plain)")).to_have_text("naïve 🧵")
    select = "({ firstChild: text }) => getSelection().setBaseAndExtent(text, 0, text, 5)"
    page.locator(".reply p").evaluate(select)
    script.delta(content=" yarn")
    script.finish(completion_tokens=51)
    expect(page.locator(".reply")).to_have_text("naïve 🧵 yarn")
    assert page.evaluate("getSelection().toString()") == "naïve"
    expect(page.locator(".reasoning em")).to_be_visible()
    expect(page.locator(".facts")).to_have_text("25.0 tokens/s · 51 tokens · first in 0.25 s")

    say(page, "And at once?")  # a reply that arrives in one burst is timed from the request
    page.evaluate("clock = 2750")
    script.delta(content="Yes")
    script.finish(completion_tokens=20)
    expect(page.locator(".facts").last).to_contain_text("40.0 tokens/s")


def test_nothing_is_lost_when_a_reply_fails(page):
    page.route(COMPLETIONS, lambda route: route.abort(), times=1)
    sent(page, "First")
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    page.route(COMPLETIONS, lambda route: route.fulfill(status=502, body="<h1>Proxy"), times=1)
    page.press("#draft", "Enter")
    expect(page.locator("#notice")).to_contain_text("status 502")
    expect(page.locator("#draft")).to_have_value("First")

    script = Script(page)
    page.press("#draft", "Enter")
    say(page, "Typed meanwhile")  # is not sent while a reply runs
    script.write(event(error={"message": "a <b>step</b> failed"}))
    expect(page.locator("#notice")).to_have_text("a <b>step</b> failed")
    expect(page.locator("#draft")).to_have_value("First\n\nTyped meanwhile")

    say(page, "Second")
    script.delta(content="Half")
    script.hang_up()
    expect(page.locator("#notice")).to_contain_text("connection was lost")
    expect(page.locator(".facts")).to_contain_text("Cut short")
    page.click(".again")
    expect(page.locator(".reply")).to_be_empty()
    page.keyboard.press("Escape")  # before any token, so the old reply comes back
    expect(page.locator(".reply")).to_have_text("Half")
    page.click(".again")
    script.delta(content="Whole")
    script.finish()
    expect(page.locator(".reply")).to_have_text("Whole")
    assert [request["messages"] for request in script.requests[1:]] == [[user("Second")]] * 3


def test_a_full_context_is_explained_and_the_chat_can_go_on(page, server):
    def text_of(tokens):
        ids = server.http.post("/tokenize", json={"model": "short", "prompt": "a b " * 400}).json()
        body = {"model": "short", "tokens": ids["tokens"][1 : tokens + 1]}
        return server.http.post("/detokenize", json=body).json()["text"]

    notice, long = page.locator("#notice"), text_of(140)
    page.select_option("#model", "short")
    configure(page, max_tokens=2, seed=1)
    sent(page, text_of(300))
    expect(notice).to_contain_text("This message does not fit in the model's context of 256 tokens")
    expect(notice.locator(".actions button")).to_have_count(0)

    sent(page, long)
    sent(page, f"More {long}")
    expect(notice).to_contain_text("The conversation does not fit")
    expect(page.locator("#draft")).to_have_value(f"More {long}")
    with page.expect_request(COMPLETIONS) as request:
        page.click("text=Go on without them")
    assert request.value.post_data_json["messages"] == [user(f"More {long}")]
    expect(page.locator("article[aria-busy=false]")).to_have_count(2)
    expect(page.locator("article:last-child .cut")).to_be_visible()
    expect(notice).to_be_hidden()

    endless = {"ignore_eos": True}
    page.route(COMPLETIONS, lambda r: r.continue_(post_data=r.request.post_data_json | endless))
    configure(page, max_tokens="")
    reload(page)
    page.evaluate(  # the context that counts is not that of a model chosen meanwhile
        """() => composer.addEventListener("submit", () => {
          model.value = "llama";
          model.dispatchEvent(new Event("change"));
        })"""
    )
    assert len(sent(page, "And?")["messages"]) == 3  # the first turn stays out
    expect(notice).to_contain_text("The reply stopped because it filled the model's context")
    page.click("#notice >> text=New chat")
    expect(page.locator("#welcome")).to_be_visible()


def test_a_dark_phone(browser, server):
    def lightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0])

    phone = {"viewport": {"width": 340, "height": 640}, "color_scheme": "dark"}
    phone |= {"has_touch": True, "is_mobile": True}
    with tab(browser, server.url, server.key, **phone) as page:
        wide = "w" * 200
        Script(page).exchange(wide, f"{wide}\n```\n{wide}\n```\n|a|b|\n|-|-|\n|{wide}|c|")
        expect(page.locator(".table")).to_be_visible()
        assert page.evaluate("[document.body.scrollWidth, scroller.scrollWidth]") == [340, 340]
        page.set_input_files("#files", [PNG])
        page.tap(".again")
        page.evaluate("stream.enqueue(new TextEncoder().encode('data: [DONE]\\n'))")
        expect(page.locator("footer .versions")).to_be_visible()
        for button in ("#toggle-sidebar", "#conversations button", "#manage .primary"):
            assert page.evaluate(SMALL_TARGETS) == []
            page.tap(button)
        page.tap("#conversations a")
        expect(page.locator("#sidebar")).to_be_hidden()
        page.tap("#open-settings")
        assert page.evaluate(SMALL_TARGETS) == []
        page.tap("#settings button")

        expect(page.locator("#engine")).to_be_hidden()
        page.click("#toggle-engine")
        expect(page.locator("#pool i").first).to_be_in_viewport()
        expect(page.locator("#chat")).to_be_hidden()
        assert lightness() < 64
        configure(page, theme="light")
        assert lightness() > 192
