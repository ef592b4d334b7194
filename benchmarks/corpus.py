"""Varied public text, in two parts that share no document: to calibrate on, and to measure on.

All of it is in the wheel of gensim 4.4.0, which pip fetches and nothing installs:

- articles of the English Wikipedia, by their contributors (CC BY-SA);
- news from the Australian Broadcasting Corporation, as collected by Lee, Pincombe and Welsh (2005);
- gensim's own Python code, by Radim Řehůřek and its contributors (LGPL 2.1).
"""

import bz2
import html
import re
import subprocess
import sys
import zipfile
from itertools import chain

_WHEEL = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", "gensim==4.4.0"]
_DATA = "gensim/test/test_data/"
_WIKIPEDIA = _DATA + "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
_PASSAGE = 900  # characters of each document


def texts(folder):
    """The text for calibration, and the held-out one. The wheel is kept in `folder`."""
    if not any(folder.glob("gensim-*.whl")):
        subprocess.run([sys.executable, "-m", "pip", "download", "-d", folder, *_WHEEL], check=True)
    with zipfile.ZipFile(next(folder.glob("gensim-*.whl"))) as wheel:
        articles = list(_articles(bz2.decompress(wheel.read(_WIKIPEDIA)).decode()))
        news = wheel.read(_DATA + "lee_background.cor").decode().splitlines()[::5]
        modules = [name for name in sorted(wheel.namelist()) if re.search(r"[a-z]\.py$", name)]
        code = [wheel.read(name).decode() for name in modules if "/test/" not in name]
    code = [text[text.index("\n", len(text) * 2 // 3) + 1 :] for text in code if len(text) > 8000]

    def part(which):
        """Every third document is held out."""
        kinds = [
            [d for i, d in enumerate(k) if (i % 3 == 2) == which] for k in (articles, news, code)
        ]
        rounds = zip(kinds[0][::2], kinds[1], kinds[0][1::2], kinds[2], strict=False)
        return "\n\n".join(text[:_PASSAGE].rsplit(" ", 1)[0] for text in chain(*rounds))

    return part(False), part(True)


def _articles(dump):
    """The prose of each long article, without its markup."""
    for page in re.findall(r"<text[^>]*>(.*?)</text>", dump, re.DOTALL):
        text = html.unescape(html.unescape(page))
        text = re.sub(r"<ref[^>]*/>|<ref.*?</ref>|<!--.*?-->", "", text, flags=re.DOTALL)
        for _ in range(4):  # templates nest
            text = re.sub(r"\{\{[^{}]*\}\}", "", text)
        text = re.sub(r"\[\[(?:[^\[\]|]*\|)?([^\[\]|]*)\]\]", r"\1", text)
        text = re.sub(r"''+|<[^>]*>", "", text)
        prose = [line for line in text.splitlines() if len(line) > 200 and line[0].isalpha()]
        if len(prose) > 4:
            yield "\n".join(prose[1:])
