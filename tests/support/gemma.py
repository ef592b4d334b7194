"""Small random Gemmas. Their windows are shorter than the tests' prompts."""

import json

from tokenizers import AddedToken, Tokenizer, models, trainers
from transformers import GemmaTokenizer

from tests.support.families import tiny_model
from tests.support.vocabularies import corpus

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "query_pre_attn_scalar": 37,
    "sliding_window": 9,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    },
}


def tiny_gemma3(folder, **settings):
    return tiny_model(folder, "gemma3_text", **GEMMA3 | settings)


CONTROLS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
RUNS = [mark * length for mark in "\n▁" for length in range(2, 6)]


def save_gemma_tokenizer(folder, turn_tokens, size=420, **config):
    """A tokenizer of Transformers' Gemma class, as published: runs of spaces are added tokens."""
    learner = Tokenizer(models.BPE())
    lines = [line.replace(" ", "▁") for text in corpus(300) for line in text.splitlines()]
    learner.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    merges = [(run[:cut], run[cut:]) for run in RUNS[::-1] for cut in range(len(run) - 1, 0, -1)]
    merges.sort(key=lambda merge: -len(merge[0]))
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = [*CONTROLS, *turn_tokens, "\n", *RUNS, *byte_tokens, *learned["vocab"]]
    vocab = {piece: i for i, piece in enumerate(list(dict.fromkeys(pieces))[:size])}
    merges += [(a, b) for a, b in learned["merges"] if a + b in vocab and a + b not in RUNS]
    tokenizer = GemmaTokenizer(vocab, merges, add_bos_token=True, **config)
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in RUNS])
    tokenizer.add_tokens(turn_tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer
