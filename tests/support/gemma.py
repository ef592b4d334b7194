"""Small random Gemmas. Their windows are shorter than the tests' prompts."""

import copy
import json

import sentencepiece
from tokenizers import AddedToken, Tokenizer, models, trainers
from transformers import GemmaTokenizer

from tests.support.families import save_model, tiny_model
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
GEMMA2 = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "query_pre_attn_scalar": 37,
    "sliding_window": 9,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
}
# Like E2B: embeddings by layer, and a last two layers that share caches and have wider MLPs.
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_key_value_heads": 2,
    "head_dim": 24,
    "global_head_dim": 40,
    "sliding_window": 9,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 14,
    "vocab_size_per_layer_input": 301,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    },
}
# Like 26B-A4B: experts, and full layers with fewer KV heads, whose keys are also their values.
GEMMA4_MOE = GEMMA4 | {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "num_key_value_heads": 3,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": None,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 22,
}


def tiny_gemma2(folder, **settings):
    return tiny_model(folder, "gemma2", **GEMMA2 | settings)


def tiny_gemma4(folder, model_type="gemma4_text", **settings):
    reference = tiny_model(folder, model_type, **copy.deepcopy(GEMMA4 | settings)).reference
    for index, layer in enumerate(reference.model.layers):
        layer.layer_scalar.fill_(0.6 + 0.2 * (index % 4))  # a buffer, and so not yet random
        layer.self_attn.q_norm.weight *= 0.4  # the scores have no other scale
    return save_model(folder, reference)


def tiny_gemma3(folder, **settings):
    return tiny_model(folder, "gemma3_text", **GEMMA3 | settings)


CONTROLS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
RUNS = [mark * length for mark in "\n▁" for length in range(2, 6)]


def save_gemma_pieces(folder, turn_tokens, size=420):
    """A `tokenizer.model` that SentencePiece trains with Gemma's settings."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus(300)),
            model_writer=file,
            model_type="bpe",
            vocab_size=size,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            user_defined_symbols=[*turn_tokens, "\n", *RUNS],
            minloglevel=2,
            **{f"{role}_id": i for i, role in enumerate(("pad", "eos", "bos", "unk"))},
            **{f"{role}_piece": f"<{role}>" for role in ("pad", "eos", "bos", "unk")},
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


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
