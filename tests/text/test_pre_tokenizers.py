"""Every `tokenizer.ggml.pre` name, on vocabularies whose merges cross words, so that cuts show."""

import json
import random
import re
from functools import cache

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from tests.support.vocabularies import FRAGMENTS, peer_encoder, write_vocabulary
from treadle.checkpoints.sources import locate
from treadle.text import load_tokenizer
from treadle.text.tokenizer.gguf_export import gguf_vocabulary
from treadle.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS

# As llama.cpp's loader lists them, in llama-cpp-python 0.3.38.
NAMES = """
a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell cohere2moe command-r dbrx
deepseek-coder deepseek-llm deepseek-r1-qwen deepseek-v3 default domyn-edge domyn-small exaone
exaone-moe exaone4 f2llmv2 falcon falcon-h1 falcon3 flint gemma4 gigachat glm4 glm5 gpt-2 gpt-4o
gpt3-finnish granite-docling granite-embed-multi-311m granite-embed-multi-97m grok-2 hunyuan
hunyuan-dense hy_v4 inkling2 jais jais-2 jina-de jina-es jina-v1-en jina-v2-code jina-v2-de
jina-v2-es jina-v5-nano joyai-llm k2-horizon kanana2 kimi-k2 kormo laguna lfm2 llada-moe llama-bpe
llama-v3 llama3 llama4 megrez mellum mellum2 midm-2.0 minerva-7b minicpm5 minimax-m2 mmbert
modern-bert mpt nemotron-3.5-embed olmo phi-2 pixtral poro-chat qwen2 qwen35 refact roberta-bpe
sarvam-moe seed-coder smaug-bpe smollm solar-open soprano spark2_5 stablelm2 starcoder superbpe
talkie tekken tekken-num3 tiny_aya trillion ufakzeka viking whitespace youtu zonos3
""".split()  # noqa: SIM905
MORE = (
    *("1234567", "'ll", "\u200c", "\u200d", "[\u200c", "\u3105", "ภาษา", "\u2026", "//", "<mask>"),
    *("<sentinel:3>", "IMGIMGABZ", " " * 9, "\r", "~", "^", "+"),
)
PIECES = [piece for piece in FRAGMENTS + MORE if piece != "x\u0323\u0301"] + ["q\u0301"]  # in NFC
ONE_OF_EACH = list({rule: name for name, rule in PRE_TOKENIZERS.items()}.values())
COUNT = 200  # texts for each name
CONTROLS = ["<unk>", "<|go|>", "<mask>"]
# Where llama.cpp's simpler patterns part from the models' own. It takes all letters for one case,
# and in some rules marks for no letters, or cuts no number from what is before or after it.
CASE_CHANGE = r"[^\W\d_A-Z]\u0301?[A-Z]|\u0301[A-Z]"
MARK = "\u0301"
NUMBER_IN_TEXT = r"\d[^\W\d]|\d[\u0301\u200c\u200d]|\s\d"
BEYOND_LLAMA_CPP = {
    "kimi-k2": f"{CASE_CHANGE}|{MARK}",
    "tiny_aya": f"{CASE_CHANGE}|{NUMBER_IN_TEXT}",
    "cohere2moe": f"{CASE_CHANGE}|{NUMBER_IN_TEXT}",
    "afmoe": r"\D\d",
}


@cache
def texts(count, seed, most=12):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randrange(1, most))) for _ in range(count)]


@cache
def trained(spelling):
    backend, alphabet = tokenizers.Tokenizer(models.BPE()), []
    if spelling == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.normalizer = normalizers.Replace(" ", "▁")  # a merge cannot hold a space
    trainer = trainers.BpeTrainer(vocab_size=3500, initial_alphabet=alphabet, show_progress=False)
    lines = texts(1500, seed=0, most=30)
    backend.train_from_iterator(
        lines if alphabet else [line.replace("🙂", "") for line in lines], trainer
    )
    return backend.to_str()


@cache
def words_and_merges(spelling):
    model = json.loads(trained(spelling))["model"]
    words = [word for word in sorted(model["vocab"], key=model["vocab"].get) if word != "<mask>"]
    words += ["zz"] + [" "] * (spelling == "text")  # no merge makes the first
    return words, [" ".join(m) for m in model["merges"] if "<mask>" not in (*m, "".join(m))]


def compiler(name):
    spelling = PRE_TOKENIZERS[name].spelling
    words, merges = words_and_merges(spelling)
    has_bytes = spelling != "bytes" and name != "soprano"
    fallback = [f"<0x{byte:02X}>" for byte in range(256 * has_bytes)]
    keys = {
        "model": "whitespace" if name == "whitespace" else "gpt2",
        "pre": name,
        "tokens": CONTROLS + words + fallback,
        "merges": merges,
        "token_type": np.array([2, 3, 3] + [1] * len(words) + [6] * len(fallback), np.int32),
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 1,
    }
    # Only in our own files does "default" name a rule.
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "treadle.family": "llama"
    }


def joined(samples, unlike):
    """Fewer and longer texts, in which no joint makes a match of `unlike`."""
    long_texts = []
    for text in samples:
        for i, start in enumerate(long_texts):
            if len(start) < 100 and not unlike.search(start + text):
                long_texts[i] += text
                break
        else:
            long_texts.append(text)
    return long_texts


def test_the_names_are_llama_cpps():
    assert sorted(PRE_TOKENIZERS) == sorted(NAMES)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ONE_OF_EACH else pytest.mark.extended)
        for name in NAMES
    ],
)
def test_each_name_gives_llama_cpps_tokens(llama_cpp, name, tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", compiler(name))
    ours, rule = load_tokenizer(path), PRE_TOKENIZERS[name]
    samples = [
        *texts(COUNT, seed=1),
        "zz",
        "a <|go|> b <mask> c",
        "a" + " " * 23 + "b",
        "\n\na\n b",
    ]
    # Texts are joined, since llama.cpp compiles its patterns for each.
    if rule.approximated:
        unlike = re.compile(BEYOND_LLAMA_CPP.get(name, CASE_CHANGE))
        samples = [text for text in samples if not unlike.search(text)]
        assert len(samples) > COUNT // 3
        samples[:-4] = joined(samples[:-4], unlike)
    else:
        samples[:COUNT] = ["".join(samples[i : i + 20]) for i in range(0, COUNT, 20)]
    with peer_encoder(path) as encode:
        for text in samples:
            assert ours.encode(text) == encode(text), text
    if not rule.cleaning() and not rule.drops_spaces:
        plain = [text for text in samples if "<mask>" not in text]
        assert [ours.decode(ours.encode(text, False)) for text in plain] == plain


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken", ["ÉCOLE", " мир", "Мир"]),
        ("gpt-4o", ["Hello", "World's", " ÉCOLE"]),
        ("youtu", ["i", "Phone"]),
        ("flint", ["i", "Phone"]),
        ("kimi-k2", ["中文", "i", "Phone", " cafe\u0301s"]),
        ("tiny_aya", ["1", "234", "  ", "5", " ", "123", "4", "x"]),
        ("afmoe", ["a", "  ", "1", "234"]),
    ],
)
def test_where_llama_cpp_simplifies_the_models_own_pattern_holds(name, words):
    text = "".join(words)
    cut = PRE_TOKENIZERS[name].pre_tokenizer().pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cut] == words


@pytest.mark.extended
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ONE_OF_EACH
        if PRE_TOKENIZERS[name].spelling == "bytes" and not PRE_TOKENIZERS[name].cleaning()
    ],
)
def test_conversion_tells_the_rules_apart(name, tmp_path):
    rule, source = PRE_TOKENIZERS[name], tokenizers.Tokenizer.from_str(trained("bytes"))
    source.pre_tokenizer, source.model.ignore_merges = rule.pre_tokenizer(), rule.whole_words
    source.decoder = tokenizers.decoders.ByteLevel()
    source.save(str(tmp_path / "tokenizer.json"))
    keys = gguf_vocabulary(locate(tmp_path, weights=False), 3500)
    assert PRE_TOKENIZERS[keys["tokenizer.ggml.pre"]].patterns == rule.patterns
