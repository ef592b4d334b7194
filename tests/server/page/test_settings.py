"""The settings dialog and the model picker."""

from tests.support.browser import Script, configure, expect, reload, say, second_tab


def next_request(page):
    script = Script(page)
    say(page, "Hello")
    return script.requests[0]


def test_changes_in_two_tabs_are_both_kept(page):
    with second_tab(page) as other:
        configure(page, temperature=0.3)
        expect(other.locator("[name=temperature]")).to_have_value("0.3")
        configure(other, top_k=7)
        other.select_option("#model", "vision")
    expect(page.locator("[name=top_k]")).to_have_value("7")
    expect(page.locator("#model")).to_have_value("llama")  # a tab keeps its model
    configure(page, seed=2)
    reload(page)
    expected = {"model": "vision", "temperature": 0.3, "top_k": 7, "seed": 2}
    assert next_request(page).items() >= expected.items()


def test_escape_after_an_invalid_value_restores_the_last_valid_one(page):
    valid = {"top_p": 0.9, "top_k": 3, "repetition_penalty": 1.1, "temperature": 0.5}
    configure(page, **valid)
    page.click("#open-settings")
    typed = {"top_p": "1.5", "top_k": "2.5", "repetition_penalty": "0", "temperature": "1e"}
    for name, text in (typed | {"seed": "4"}).items():
        page.locator(f"[name={name}]").select_text()
        page.keyboard.type(text)
    page.keyboard.press("Escape")
    expect(page.locator("[name=top_p]")).to_have_value("0.9")
    assert next_request(page).items() >= (valid | {"seed": 4}).items()
    reload(page)
    assert next_request(page).items() >= (valid | {"seed": 4}).items()


def test_the_server_takes_the_extremes_that_the_dialog_allows(used_page, server):
    for end in ("min", "max"):
        values = used_page.locator("#sampling input").evaluate_all(
            f"(fields) => Object.fromEntries(fields.map((f) => [f.name, Number(f.{end})]))"
        )
        body = {"model": "short", "messages": [{"role": "user", "content": "Hi"}], **values}
        assert server.http.post("/v1/chat/completions", json=body).status_code == 200


def test_the_picker_shows_a_load_and_its_failure(page):
    states, loads = {"llama": "loaded", "vision": "unloaded", "huge": "unloaded"}, []
    page.route(
        "**/v1/models",
        lambda route: route.fulfill(json={"data": [{"id": n, "state": states[n]} for n in states]}),
    )
    page.route("**/tokenize", lambda route: loads.append(route))
    reload(page)
    expect(page.locator("optgroup[label=Loaded] option")).to_have_text(["llama"])
    with page.expect_request("**/tokenize") as request:
        page.select_option("#model", "vision")
    assert request.value.post_data_json["model"] == "vision"
    expect(page.locator("#model-state")).to_have_text("Loading…")
    expect(page.locator("#engine-problem")).to_contain_text("once the model is loaded")
    assert next_request(page)["model"] == "vision"
    expect(page.locator(".facts")).to_have_text("Loading vision…")
    states["vision"] = "loaded"
    loads.pop().continue_()
    expect(page.locator("#model-state, .facts")).to_have_text(["", ""])
    expect(page.locator("#model")).to_have_value("vision")

    page.select_option("#model", "huge")
    expect(page.locator("#model-state")).to_have_text("Loading…")
    loads.pop().fulfill(status=400, json={"error": {"message": "huge needs 99 GiB"}})
    expect(page.locator("#notice")).to_have_text("huge needs 99 GiB")
    expect(page.locator("#model-state")).to_have_text("Not loaded")
