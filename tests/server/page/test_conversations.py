"""Conversations that the browser keeps: with two tabs, and with storage that is full or blocked."""

import base64
import json
import random

from markdown_it import MarkdownIt

from tests.support.browser import (
    Script,
    configure,
    expect,
    reload,
    say,
    second_tab,
    tab,
    wait_until_saved,
)
from tests.support.pictures import data_url, encoded, noise

TITLES = "#conversations a span"
SHOWN = ".message, .reply"


def manage(page, title):
    page.get_by_label(f"Rename, export or delete {title}").click()


def delete(page, title):
    manage(page, title)
    page.once("dialog", lambda question: question.accept())
    page.click("#manage [value=delete]")


def downloaded(page, button):
    with page.expect_download() as download:
        page.click(button)
    return download.value.suggested_filename, download.value.path().read_text()


def texts(export):
    conversations = json.loads(export)["conversations"]
    return [sorted(message["text"] for message in each["messages"]) for each in conversations]


def test_conversations_are_reopened_searched_renamed_exported_and_deleted(page):
    script = Script(page)
    script.exchange("Looms", "They *weave* (cloth).")
    page.click("#new-chat")
    script.exchange("Tea", "Green")
    page.evaluate("sessionStorage.clear()")  # as closing the tab does
    page.click("#new-chat")
    reload(page)
    expect(page.locator(TITLES)).to_have_text(["Tea", "Looms"])

    page.fill("#search", "* (CLOTH")
    expect(page.locator("#conversations small")).to_have_text(["They *weave* (cloth)."])
    page.click("#conversations a")
    expect(page.locator(SHOWN)).to_have_text(["Looms", "They weave (cloth)."])
    page.fill("#search", "")

    manage(page, "Looms")
    page.keyboard.type("Weaving")
    page.keyboard.press("Enter")
    expect(page.locator(TITLES)).to_have_text(["Tea", "Weaving"])
    expect(page).to_have_title("Weaving · Treadle")
    manage(page, "Weaving")
    assert downloaded(page, "[value=markdown]") == (
        "Weaving.md",
        "# Weaving\n\n## You\n\n```text\nLooms\n```\n\n## llama\n\nThey *weave* (cloth).\n",
    )
    _, export = downloaded(page, "#export-all")
    assert texts(export) == [["Green", "Tea"], ["Looms", "They *weave* (cloth)."]]

    manage(page, "Tea")
    page.click("#manage [value=delete]")  # the question is dismissed
    page.keyboard.press("Escape")
    delete(page, "Weaving")
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator(TITLES)).to_have_text(["Tea"])
    left = page.evaluate("async () => (await import('./page/database.js')).readMessages()")
    assert sorted(message["text"] for message in left) == ["Green", "Tea"]


def test_a_markdown_export_is_inert_in_a_viewer_that_allows_html(used_page):
    said = "<b>__init__</b>\n```\n## llama"
    kept = ["*Fine* `<b>`\n1. a\n   ```c\n   #include <x>\n   ```", "[a](https://a.invalid)"]
    fenced = ["<img src=x>", "![a](https://a.invalid)", "[a](javascript:b)", "```py\nstopped"]
    fenced += ["`<b>` <b>", "[a]: https://a.invalid"]
    document = used_page.evaluate(
        """async ([said, replies]) => {
          const conversation = new (await import("./page/conversation.js")).Conversation();
          for (const text of replies) {
            const { id } = conversation.add(conversation.leaf, { text: said, images: [] });
            conversation.add(id, { text, model: "<m>" });
          }
          return (await import("./page/markdown_export.js")).markdownOf(conversation);
        }""",
        [said, fenced + kept],
    )
    viewer = MarkdownIt("commonmark")
    tokens, html = viewer.parse(document), viewer.render(document)
    assert [t.content[:-1] for t in tokens if t.info == "text"] == [said] * len(fenced + kept)
    assert [t.content[:-1] for t in tokens if t.info == "markdown"] == fenced
    assert all(viewer.render(reply) in html for reply in kept)
    assert html.startswith("<h1>&lt;b&gt;__init__&lt;/b&gt; ``` ## llama</h1>")
    assert html.count("<h2>&lt;m&gt;</h2>") == len(fenced + kept)


def test_two_tabs_add_to_one_conversation_and_a_closed_one_leaves_its_reply(page):
    script = Script(page)
    script.exchange("Start", "Begun")
    wait_until_saved(page)
    with second_tab(page) as other:
        theirs = Script(other)
        say(page, "Mine")  # while it streams, this tab does not take in the other's changes
        other.get_by_label("Edit message").last.wait_for()
        expect(other.locator(".message")).to_have_text(["Start", "Mine"])
        other.locator(".again").first.click()
        theirs.delta(content="Half")
        script.delta(content="Whole")
        script.finish()
        page.fill("#search", "Half")
        expect(page.locator("#conversations small")).to_have_text("Half")  # saved while it streams
    expect(page.locator(SHOWN)).to_have_text(["Start", "Begun", "Mine", "Whole"])
    page.get_by_label("Next reply").first.click()
    expect(page.locator(SHOWN)).to_have_text(["Start", "Half"])
    expect(page.locator(".facts")).to_contain_text("Unfinished")

    wait_until_saved(page)
    with second_tab(page) as other:  # deleting under a running reply leaves no fragment
        say(page, "Still here")
        expect(other.locator(".message")).to_have_count(2)
        delete(other, "Start")
        expect(other.locator(TITLES)).to_have_count(0)
        script.delta(content="Yes")
        script.finish()
        other.click("#conversations a")
        expect(other.locator(SHOWN)).to_have_text(["Start", "Half", "Still here", "Yes"])
        delete(other, "Start")
        expect(page.locator("#welcome")).to_be_visible()


def test_what_the_released_page_stored_still_opens(page):
    picture = data_url(noise(8, 8))
    facts = {"tokens": 7, "cachedTokens": 0, "tokensPerSecond": 2.5, "secondsToFirst": 1}
    turns = [
        {
            "message": {"text": "Old", "images": [picture]},
            "reply": {"text": "**Kept**", "reasoning": "Hm", "ending": "stop", **facts},
        },
        {
            "message": {"text": "Last", "images": []},
            "reply": {"text": "Cut", "reasoning": "", "ending": "cancelled", **facts},
        },
    ]
    settings = {"model": "vision", "system": "Be old.", "top_k": "5", "top_p": "7", "theme": "dark"}
    page.evaluate(
        """([turns, settings]) => {
          sessionStorage["treadle.turns"] = JSON.stringify(turns);
          localStorage["treadle.settings"] = JSON.stringify(settings);
        }""",
        [turns, settings],
    )
    for _ in range(2):
        reload(page)
        expect(page.locator(SHOWN)).to_have_text(["Old", "Kept", "Last", "Cut"])
        expect(page.locator(TITLES)).to_have_text(["Old"])
    expect(page.locator(".message img")).to_have_attribute("src", picture)
    expect(page.locator(".facts").last).to_contain_text("Stopped · 2.5 tokens/s · 7 tokens")
    script = Script(page)
    say(page, "New")
    [request] = script.requests
    assert (request["model"], request["top_k"], len(request["messages"])) == ("vision", 5, 6)
    assert "top_p" not in request  # that page stored invalid values too


def test_full_storage_keeps_the_text_and_says_so_until_there_is_room(browser, server):
    def attach(seed):
        padded = encoded(noise(4, 4)) + random.Random(seed).randbytes(600_000)
        page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": padded})
        expect(page.locator("#attachments img")).to_have_count(1)
        return base64.b64encode(padded).decode()

    with tab(browser, server.url, server.key, starts=False) as page:
        page.goto(f"{server.url}/health")  # the quota must be set before the database is opened
        quota = {"origin": server.url, "quotaSize": 1_300_000}
        page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
        page.goto(server.url)
        expect(page.locator("#model")).to_have_value("llama")
        script = Script(page)
        attach(1)
        script.exchange("Fits", "Yes")
        page.click("#new-chat")
        second = attach(2)
        say(page, "Overflows")
        expect(page.locator("#unsaved")).to_be_visible()
        script.delta(content="No")  # text after the refusal is still saved
        script.finish()
        wait_until_saved(page)
        expect(page.locator("#unsaved")).to_contain_text("full, so the images of 1 conversation")
        assert second in downloaded(page, "#unsaved button")[1]
        with second_tab(page) as other:
            expect(other.locator(".message small")).to_have_text("1 image could not be saved")
            expect(other.locator(".reply")).to_have_text("No")
        delete(page, "Fits")
        expect(page.locator("#unsaved")).to_be_hidden()
        reload(page)
        expect(page.locator(".message img")).to_have_count(1)


def test_with_storage_blocked_the_tab_holds_the_conversations_and_warns(page):
    page.evaluate("indexedDB.deleteDatabase('treadle') && null")  # so that it is opened again
    page.evaluate(
        """() => {
          const refuse = () => { throw new DOMException("denied", "SecurityError"); };
          IDBFactory.prototype.open = Storage.prototype.setItem = refuse;
        }"""
    )
    configure(page, seed=1)
    expect(page.locator("#notice")).to_contain_text("refuses to store settings")
    script = Script(page)
    script.exchange("One", "First")
    page.click("#new-chat")
    script.exchange("Two", "Second")
    expect(page.locator("#unsaved")).to_contain_text("refuses to store 2 conversations")
    page.fill("#search", "first")
    expect(page.locator(TITLES)).to_have_text(["One"])
    page.click("#conversations a")
    expect(page.locator(SHOWN)).to_have_text(["One", "First"])
    assert texts(downloaded(page, "#unsaved button")[1]) == [["First", "One"], ["Second", "Two"]]
    page.click("#export-all")  # which would lack whatever was stored earlier
    expect(page.locator("#notice")).to_contain_text("could not be exported: denied")
    page.evaluate("location.hash = 'stored'")
    expect(page.locator("#notice")).to_contain_text("could not be read: denied")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
