import re

import pytest
from markdown_it import MarkdownIt

from tests.support.browser import tab

# What is ours alone (wrappers, the copy button, colours) is taken off before comparing.
RENDER = """async (text) => {
  const { markdown } = await import("./page/markdown.js");
  const root = document.createElement("div");
  root.append(...markdown(text));
  for (const node of root.querySelectorAll("header")) node.remove();
  for (const node of root.querySelectorAll("div, span")) node.replaceWith(...node.childNodes);
  return root.innerHTML;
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
    "<script>alert(1)</script> <a href=x>y</a>",
]


@pytest.fixture(scope="module")
def page(browser, server):
    with tab(browser, server.url, server.key) as page:
        yield page


def essence(html):
    """We put every item's text in a paragraph, and align by class."""
    html = re.sub(r' (target|rel|title)="[^"]*"| class="language-\w+"| start="1"', "", html)
    html = re.sub(r"<(/?)s>", r"<\1del>", html.replace('style="text-align:', 'class="'))
    html = html.replace("<hr />", "<hr>").replace("</p>", "").replace("<li>\n", "<li>")
    return re.sub(r"\n(?=<|$)", "", html.replace("<li><p>", "<li>"))


@pytest.mark.parametrize("text", STANDARD)
def test_it_agrees_with_commonmark(page, text):
    reference = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    assert essence(page.evaluate(RENDER, text)) == essence(reference.render(text))


def test_arithmetic_and_latex_are_left_alone(page):
    text = r"2*3*4 = \(x_1 + x_2\) and \[y\]"
    assert page.evaluate(RENDER, text) == f"<p>{text}</p>"


def test_only_web_and_mail_addresses_become_links(page):
    for target in ("javascript:alert(1)", "JavaScript:x", "data:text/html,x", "/admin", "//host"):
        for text in (f"[a]({target})", f"![a]({target})"):
            assert page.evaluate(RENDER, text) == f"<p>{text}</p>"
    html = page.evaluate(RENDER, "![cat](https://a.invalid/c.png) (see https://b.invalid/x_y).")
    assert essence(html) == (
        '<p><a href="https://a.invalid/c.png">cat</a> '
        '(see <a href="https://b.invalid/x_y">https://b.invalid/x_y</a>).'
    )
    assert html.count('rel="noopener noreferrer"') == 2


def test_growing_a_reply_in_place_equals_drawing_it_afresh(page):
    differing = page.evaluate(
        """async (text) => {
          const { markdown } = await import("./page/markdown.js");
          const { element, patch } = await import("./page/dom.js");
          const grown = element("div");
          return [...text].map((_, end) => text.slice(0, end + 1)).filter((prefix) => {
            patch(grown, markdown(prefix));
            return !grown.isEqualNode(element("div", {}, markdown(prefix)));
          });
        }""",
        "\n\n".join(sorted(STANDARD, key=lambda text: "unclosed" in text)),
    )
    assert differing == []


@pytest.mark.parametrize("unit", [">", "- ", "1. ", "*a ", "_a b*", "[", "[a](", "a`", "|-", " "])
def test_a_model_stuck_in_a_loop_is_still_drawn(page, unit):
    assert "end" in page.evaluate(RENDER, unit * 20_000 + " end")
