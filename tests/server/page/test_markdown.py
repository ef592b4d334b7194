"""A reply's way from text to the server's tree, and from there to the page's nodes."""

import re

import httpx
import psutil
import pytest
from markdown_it import MarkdownIt
from pygments.lexers.python import PythonLexer

from tests.support.browser import Script, expect, say
from treadle.server.markdown_tree import parse
from treadle.server.markdown_worker import MAX_TEXT_BYTES

# What is ours alone (wrappers, the copy button, colours, marks) is taken off before comparing.
RENDER = """async (texts) => {
  const { MarkdownView } = await import("./page/markdown.js");
  const drawn = [];
  for (const text of texts) {
    const root = document.createElement("div");
    const view = new MarkdownView(root);
    view.show(text, true);
    await view.update();
    for (const node of root.querySelectorAll("header, .mark")) node.remove();
    for (const node of root.querySelectorAll("div, span")) node.replaceWith(...node.childNodes);
    drawn.push(root.innerHTML);
  }
  return drawn;
}"""
STANDARD = [
    "# One\n### Three *it*\n#hash\n\ntext\n\n---\n* * *\nmore",
    "**bold** *it* _it_ __bold__ ***both*** ~~gone~~ **a *b* c** *a **b** c* **a *b***",
    "snake_case_name, 2 * 3 * 4, **Title:** text, (*aside*), un**believ**able, **open",
    r"\*not\* `a *b* <c>` `` a`b `` ` alone \_",
    "[a **b**](https://example.com/x_(y)?a=1&b=2) <https://example.com> [m](mailto:a@example.com)",
    "- a\n- b\n  - c\n    - d\n- e\n\nafter",
    "Steps:\n1. a\n2. b\n   - c\n\n   more\n3. d\n- other",
    "9. nine\n10. ten\n\n    ```sh\n    ls # all\n\n      -l\n    ```\n11. eleven",
    "> a\n> > b\n>\n> - c\n\nd",
    "````md\n```js\nx\n```\n````\n~~~\n*y*\n~~~\n```unclosed\n<b>",
    "Before\n| a | b | c |\n|---|:-:|--:|\n| `x \\| y` | **2** | 3 |\n\nafter",
    "a | b\n--|--\n1 | 2\n\nnot | a table",
    r"__init__, w*h*d, C:\Users\me\.ssh, &copy; a\ b" + "\n\n    if a:\n        b\n\nc  \nd",
    "Title\n=====\n1. a\r\n\r\n2. b\r\n\r\n🧵\n#x\n\nend",
    "<script>alert(1)</script> <a href=x>y</a>",
]
LONG = "\n\n".join(sorted(STANDARD, key=lambda text: "unclosed" in text))


def essence(html):
    html = re.sub(r' (target|rel|title|data-language)="[^"]*"| class="language-\w+"', "", html)
    html = html.replace('style="text-align:', 'class="').replace(" />", ">")
    return re.sub(r"\n(?=<|$)|(?<=>)\n", "", html)


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


def test_the_page_draws_what_the_librarys_own_renderer_writes(used_page):
    reference = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    expected = [essence(reference.render(text)) for text in STANDARD]
    assert [essence(html) for html in used_page.evaluate(RENDER, STANDARD)] == expected

    links = "![cat](https://a.invalid/c.png) (https://b.invalid/x_y) a.py"
    [html] = used_page.evaluate(RENDER, [links])
    assert essence(html) == (
        '<p><a href="https://a.invalid/c.png">cat</a> '
        '(<a href="https://b.invalid/x_y">https://b.invalid/x_y</a>) a.py</p>'
    )
    assert html.count('rel="noopener noreferrer"') == 2


def test_products_of_numbers_and_latex_keep_their_marks():
    [paragraph] = parse(r"2*3*4 = \(x_1 + x_2\) and \[y\]")["blocks"]
    assert text_of(paragraph) == r"2*3*4 = \(x_1 + x_2\) and \[y\]"
    assert "span" not in str(paragraph)


def test_only_web_and_mail_addresses_become_links():
    for target in ("javascript:alert(1)", "JavaScript:x", "data:text/html,x", "/admin", "//host"):
        for text in (f"[a]({target})", f"![a]({target})", f"<{target}>"):
            assert parse(text)["blocks"] == [["p", {}, text]]


@pytest.mark.parametrize("language", ["python", "console", "robotframework", "raw", "nothing", ""])
@pytest.mark.parametrize("code", ["", "\n\n\ufeff$ a\t= 'b'  \n\n", "\ufeffx"])
def test_colouring_changes_no_character(language, code):
    [block] = parse(f"```{language}\n{code}\n```")["blocks"]
    assert text_of(block) == code


def test_a_lexer_that_fails_costs_only_the_colours(monkeypatch):
    monkeypatch.setattr(PythonLexer, "get_tokens", lambda *_: [][0])
    [block] = parse("```python\nif a\n```")["blocks"]
    assert block == ["pre", {"data-language": "python"}, ["code", {}, "if a"]]


def test_settled_blocks_never_change():
    whole, kept, start = parse(LONG)["blocks"], [], 0
    for end in range(len(LONG) + 1):
        tree = parse(LONG[start:end])
        kept += tree["blocks"][: tree["settled"]]
        start += len("".join(LONG[start:end].splitlines(keepends=True)[: tree["lines"]]))
    assert kept == whole[:-2]


def test_a_growing_reply_is_sent_from_its_open_blocks_and_ends_as_the_whole(used_page):
    grown, whole, sizes = used_page.evaluate(
        """async (text) => {
          const { MarkdownView } = await import("./page/markdown.js");
          const [realFetch, sizes] = [fetch, []];
          window.fetch = (path, options) => {
            if (path === "markdown") sizes.push(options.body.length);
            return realFetch(path, options);
          };
          const [grown, whole] = [0, 1].map(() => new MarkdownView(document.createElement("div")));
          for (let end = 1; end < text.length; end += 23) {
            grown.show(text.slice(0, end), false);
            await grown.update();
          }
          for (const view of [grown, whole]) {
            view.show(text, true);
            await view.update();
          }
          return [grown.root.innerHTML, whole.root.innerHTML, sizes];
        }""",
        f"[early]\n\n{LONG}\n```\n\n[early]: https://example.com",
    )
    assert grown == whole
    assert grown.startswith("<p><a ")
    assert max(sizes[:-2]) < len(LONG) / 3


def test_a_reply_is_plain_text_while_the_server_is_away(page):
    script = Script(page)
    say(page, "Hello")
    script.delta(content="# One\n\nTwo\n\nThree")
    expect(page.locator(".reply h1")).to_have_text("One")
    page.route("**/markdown", lambda route: route.abort())
    script.delta(content=" *four*")
    script.finish()
    expect(page.locator(".reply > *")).to_have_text(["One", "Two\n\nThree *four*"])
    page.unroute("**/markdown")
    expect(page.locator(".reply > *")).to_have_text(["One", "Two", "Three four"])


@pytest.mark.parametrize(
    "text",
    [
        *(unit * 300 + " end" for unit in (">", "- ", "1. ")),
        "*a " * 300 + "b* " * 300,
        "[a] " * 2000 + "\n\n[a]: https://example.com/" + "x" * 2000,
        "[a](" * 60_000,
    ],
    ids=lambda text: text[:4],
)
def test_a_model_stuck_in_a_loop_loses_only_its_formatting(text):
    assert parse(text, seconds=0.1)["blocks"] == [["p", {"class": "plain"}, text]]


def test_code_that_is_slow_to_colour_loses_only_its_colours():
    code = "a = (1, 'b');" * 19_000
    parse("```python\n```")  # imports the lexer
    [block] = parse(f"```python\n{code}\n```", seconds=0.1)["blocks"]
    assert block == ["pre", {"data-language": "python"}, ["code", {}, code]]


def test_the_route_is_guarded_and_outlives_its_process(server):
    def post(content):
        return server.http.post("/markdown", content=content)

    assert httpx.post(f"{server.url}/markdown", content="a", trust_env=False).status_code == 401
    assert post(b"a" * (MAX_TEXT_BYTES + 1)).status_code == 413
    assert post(b"\xff\n").json()["blocks"] == [["p", {}, "\ufffd"]]
    [worker] = psutil.Process(server.process.pid).children()
    worker.suspend()  # as if it were busy for ever
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/markdown", content="a", timeout=httpx.Timeout(60, read=0.2))
    body = {"model": "llama", "prompt": "a", "max_tokens": 2}
    assert server.http.post("/v1/completions", json=body).status_code == 200
    worker.kill()
    assert post("*b*").json()["blocks"] == [["p", {}, ["em", {}, "b"]]]
