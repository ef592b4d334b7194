"""A server reloads models while its threads live on, so a closed tokenizer must leave nothing."""

import subprocess
import sys

RELOADS = """
import itertools, string, psutil, tokenizers
from treadle.text.tokenizer.library import LibraryCodec

letters = string.ascii_lowercase
text = " ".join(map("".join, itertools.islice(itertools.product(letters, repeat=8), 5000)))
for reload in range(30):
    if reload == 5:
        before = psutil.Process().memory_info().rss
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(letters, range(26))), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    assert len(LibraryCodec(backend).encode(text)) == 40_000
print(psutil.Process().memory_info().rss - before)
"""


def test_closed_tokenizers_leave_no_words_in_the_thread_that_used_them():
    growth = int(subprocess.check_output([sys.executable, "-c", RELOADS]))
    assert growth < 8 * 2**20  # with the library's cache, each reload keeps over 1 MiB
