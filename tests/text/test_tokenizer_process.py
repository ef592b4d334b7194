"""A tokenizer in a process of its own gives what it gives here."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

import treadle
from tests.support.tiny import save_tokenizer
from treadle.checkpoints import locate
from treadle.text.tokenizer.process import read_tokenizer_apart

LARGE = 5000
TEXTS = ["", " the héllo 🧵", "<|im_start|>in<|im_end|>", "all the " * 2000]


def apart(folder):
    return read_tokenizer_apart(locate(folder, weights=False), LARGE)


def save_word_pieces(folder):
    """Its text is not its tokens' bytes, so the process must decode too."""
    tokens = ["[UNK]", "the", "a", "##ll", "in", "h", "##é", "##o"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({token: i for i, token in enumerate(tokens)})
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.save(str(folder / "tokenizer.json"))


def behaviour(tokenizer):
    with ThreadPoolExecutor(4) as threads:
        encoded = list(threads.map(tokenizer.encode, TEXTS))
    every = range(tokenizer.vocab_size)
    return (
        encoded,
        [tokenizer.encode(text, parse_special=False) for text in TEXTS],
        [tokenizer.decode(ids) for ids in encoded],
        [(tokenizer.id_to_token(i), tokenizer.token_bytes(i)) for i in every],
        [tokenizer.token_to_id(token) for token in ("in", "absent")],
        (tokenizer.bos_token_id, tokenizer.eos_token_ids, tokenizer.chat_template),
    )


@pytest.mark.parametrize("save", [lambda folder: save_tokenizer(folder, LARGE), save_word_pieces])
def test_it_behaves_alike_and_its_process_ends_with_it(tmp_path, save):
    save(tmp_path)
    tokenizer = apart(tmp_path)
    assert behaviour(tokenizer) == behaviour(treadle.load_tokenizer(tmp_path))
    process = tokenizer.codec._process
    del tokenizer
    assert process.returncode is not None


def test_it_is_built_here_if_no_process_can_start(tmp_path, monkeypatch):
    save_tokenizer(tmp_path, LARGE)
    monkeypatch.setattr("sys.executable", str(tmp_path / "absent"))
    assert apart(tmp_path).encode(TEXTS[1]) == treadle.load_tokenizer(tmp_path).encode(TEXTS[1])


def test_a_broken_file_raises_its_own_error(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(treadle.ModelError, match="is not a valid tokenizer"):
        apart(tmp_path)


def test_it_outlives_a_signal_to_drain_and_its_death_is_an_error(tmp_path):
    save_tokenizer(tmp_path, LARGE)
    tokenizer = apart(tmp_path)
    process, ids = tokenizer.codec._process, tokenizer.encode("the")
    assert os.getpgid(process.pid) != os.getpgrp()  # so Ctrl-C never reaches it
    os.kill(process.pid, signal.SIGTERM)
    assert tokenizer.encode("the") == ids
    process.kill()
    process.wait()
    with pytest.raises(treadle.ResourceError, match="process does not answer"):
        tokenizer.encode("the")
