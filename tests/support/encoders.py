"""Small random models that embed or rerank, saved by Transformers, and what they should give."""

import json
import string
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import tiny

VOCABULARY = 288
LIMIT = 700  # tokens: more than a segment of the attention kernel
SENTENCE = "The shuttle carries the weft, 42 times; then it rests. "
TEXTS = ["a", "", "Crème brûlée à Noël", "织布机 はた", " the  loom\n", SENTENCE, SENTENCE * 12]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": LIMIT,
}
_DECODER = {"num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
_NO_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"))
# Each has its classes' prefix in Transformers, its vocabulary, its pooling and its own settings.
FAMILIES = {
    "bert": ("Bert", "wordpiece", "cls_token", {}),
    "xlm-roberta": ("XLMRoberta", "unigram", "mean_tokens", {"max_position_embeddings": LIMIT + 2}),
    "mpnet": ("MPNet", "wordpiece", "mean_tokens", {"max_position_embeddings": LIMIT + 2}),
    "modernbert": (
        "ModernBert",
        "bpe",
        "mean_tokens",
        {"local_attention": 10, "pad_token_id": 0, "classifier_pooling": "mean", **_NO_IDS},
    ),
    "nomic_bert": ("NomicBert", "wordpiece", "mean_tokens", {}),
    "gemma3_embedding": (
        "Gemma3Text",
        "bpe",
        "mean_tokens",
        {
            **_DECODER,
            "use_bidirectional_attention": True,
            "sliding_window": 12,
            "sliding_window_pattern": 3,
            "query_pre_attn_scalar": 32,
        },
    ),
    "qwen3_embedding": ("Qwen3", "bpe", "lasttoken", _DECODER),
}


def tiny_encoder(folder, family="bert", *, labels=0, pooling=None, dense=(), **settings):
    """Saves an embedding model or, with `labels`, a classifier. `dense` is (width, activation)s."""
    transformers.logging.disable_progress_bar()
    prefix, vocabulary, usual, own = FAMILIES[family]
    if labels:
        settings["num_labels"] = labels
    config = getattr(transformers, f"{prefix}Config")(**SIZES | own | settings)
    model = getattr(transformers, prefix + ("ForSequenceClassification" if labels else "Model"))
    model = model(config).eval().requires_grad_(False)
    tiny.randomise(model, 0)
    model.save_pretrained(folder)
    tokenizer = save_tokenizer(folder, vocabulary)
    layers = [] if labels else save_modules(folder, pooling or usual, dense)

    def run(*texts, skip=0):
        encoded = tokenizer.encode(*texts)
        ids = torch.tensor([encoded.ids])
        types = {"token_type_ids": torch.tensor([encoded.type_ids])} if family == "bert" else {}
        if labels:
            return model(ids, attention_mask=torch.ones_like(ids), **types).logits[0, 0]
        rows = model(ids).last_hidden_state[0, skip:]
        pooled = {"cls_token": rows[0], "lasttoken": rows[-1], "max_tokens": rows.amax(0)}
        vector = torch.nn.Sequential(*layers)(pooled.get(pooling or usual, rows.mean(0)))
        return vector / vector.norm()

    return SimpleNamespace(
        folder=folder,
        tokenizer=tokenizer,
        embed=lambda texts, skip=0: np.stack([run(text, skip=skip) for text in texts]),
        rerank=lambda query, texts: np.stack([run(query, text) for text in texts]),
    )


def save_modules(folder, pooling, dense):
    """Writes sentence-transformers' files, and gives the dense layers."""
    kinds, layers, width = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"], [], 64
    paths = ["", *(f"{i}_{kind}" for i, kind in enumerate(kinds) if i)]
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{pooling}": True})
    for path, (outputs, activation) in zip(paths[2:], dense, strict=False):
        linear = torch.nn.Linear(width, outputs, activation != "Identity").requires_grad_(False)
        tiny.randomise(linear, outputs)
        sizes = {"in_features": width, "out_features": outputs, "bias": linear.bias is not None}
        config = sizes | {"activation_function": f"torch.nn.{activation}"}
        write_json(folder / path / "config.json", config)
        tensors = {f"linear.{name}": value for name, value in linear.state_dict().items()}
        save_file(tensors, folder / path / "model.safetensors")
        layers, width = [*layers, linear, getattr(torch.nn, activation)()], outputs
    return layers


def save_tokenizer(folder, kind):
    letters = string.ascii_lowercase + string.digits
    if kind == "wordpiece":
        first, last = "[CLS]", "[SEP]"
        special = {"unk": "[UNK]", "pad": "[PAD]", "cls": first, "sep": last}
        tokens = [*special.values(), *letters, *(f"##{c}" for c in letters), "the", "##ft", *",.织"]
        tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
    elif kind == "unigram":
        first, last = "<s>", "</s>"
        special = {"bos": first, "pad": "<pad>", "eos": last, "unk": "<unk>"}
        pieces = [*special.values(), "▁the", "▁t", "he", "ft", "es", *"▁,.Tèé织", *letters]
        tokenizer = Tokenizer(models.Unigram([(p, -i / 8) for i, p in enumerate(pieces)], 3))
        # The published vocabularies' character map, which also makes all whitespace a space.
        rules = SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_model_proto()
        character_map = ModelProto.FromString(rules).normalizer_spec.precompiled_charsmap
        tokenizer.normalizer = normalizers.Precompiled(character_map)
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.Metaspace()
    else:
        first, last = tiny.TURN_START, tiny.TURN_END
        special = {"bos": first, "eos": last}
        tiny.save_tokenizer(folder, VOCABULARY)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special.values()))
    between = f"{last} {last}" if kind == "unigram" else last
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{first} $A {last}",
        pair=f"{first} $A {between} $B:1 {last}:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (first, last)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {f"{role}_token": token for role, token in special.items()}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(folder / "tokenizer_config.json", config)
    return tokenizer


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def amend_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
