"""Files that the real Ollama converts from small random folders, against Transformers."""

import hashlib
import json
from functools import partial

import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import treadle
from tests.support import encoders, gemma, towers
from tests.support.adapters import write_adapter
from tests.support.experts import typical_error
from tests.support.families import IDS, edit_config, edit_tensors, logits_of, tiny_model
from tests.support.ollama_program import Ollama
from tests.support.pictures import features, noise
from tests.support.references import reference_greedy, reference_logits, relative_error
from tests.support.vocabularies import corpus
from treadle.checkpoints import locate, ollama_store
from treadle.checkpoints.gguf_file import read_metadata

pytestmark = pytest.mark.extended

FULL, SLIDING, ORIGINAL = gemma.FULL, gemma.SLIDING, "original_max_position_embeddings"
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
YARN = {"rope_type": "yarn", "factor": 16.0, ORIGINAL: 32, "rope_theta": 5000.0}
PLAIN = {"rope_type": "default", "rope_theta": 5000.0}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 22, "q_lora_rank": 26, "v_head_dim": 18}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 14, "routed_scaling_factor": 1.8}
CONVOLVING = {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 12}
MAMBA = {"num_hidden_layers": ..., "head_dim": 22, "chunk_size": 16, "ssm_state_size": 14}
MAMBA |= {"mamba_num_heads": 16, "mamba_head_dim": 12, "n_groups": 2}
SCALAR = {"query_pre_attn_scalar": 24}  # GGUF has no key for any but the head size

# A name starts with the `model_type`.
TEXT_MODELS = {
    "llama": {
        "rope_parameters": PLAIN
        | {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 32}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "llama with wide heads": {"head_dim": 28},
    "qwen2": {},
    "phi3": {},
    "phi3 with LongRoPE": {
        ORIGINAL: 128,
        "rope_parameters": PLAIN
        | {"rope_type": "longrope", "short_factor": [1.5] * 10, "long_factor": [4.0] * 10},
    },
    "gemma2": gemma.GEMMA2 | SCALAR,
    "gemma3_text": gemma.GEMMA3
    | SCALAR
    | {"rope_parameters": {FULL: PLAIN, SLIDING: PLAIN | {"rope_theta": 300.0}}},
    "olmo3": {
        "sliding_window": 19,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {FULL: YARN | {"attention_factor": 1.3}, SLIDING: PLAIN},
    },
    "ministral3": {
        "head_dim": 22,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
        | {"beta_fast": 4.0, "beta_slow": 0.5},
    },
    "lfm2": CONVOLVING | {"block_multiple_of": 7, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": CONVOLVING | EXPERTS | {"num_dense_layers": 1},
    "qwen3_next": DELTA
    | EXPERTS
    | {"layer_types": ["linear_attention", FULL], "head_dim": 24}
    | {"shared_expert_intermediate_size": 23},
    "glm4_moe_lite": ROUTED | LATENT,
    "deepseek_v3": ROUTED
    | LATENT
    | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 3, "first_k_dense_replace": 1, "scoring_func": "sigmoid"}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "nemotron_h": MAMBA | {"hybrid_override_pattern": "M*-"},
    "nemotron_h with experts": MAMBA
    | ROUTED
    | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 23},
}
QWEN_3_5 = DELTA | {"layer_types": ["linear_attention", FULL, "linear_attention"]}
GEMMA_3_4B = {"num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4}
GEMMA_3_4B |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "layer_types": None}
IMAGE_MODELS = {
    "gemma3": partial(towers.gemma3, **GEMMA_3_4B),
    "gemma4": partial(towers.gemma4, pad_token_id=0),  # as published: the file has no key for it
    "gemma4_experts": partial(
        towers.gemma4,
        large=True,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=22,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "mistral3": towers.mistral3,
    "mistral_small": partial(towers.mistral3, text_type="mistral"),
    "qwen3_vl": towers.qwen3_vl,
    "qwen3_vl_moe": towers.qwen3_vl_moe,
    "qwen3_5": partial(towers.qwen3_vl, model_type="qwen3_5", sections=(1, 1, 1), **QWEN_3_5),
    "qwen3_5_moe": partial(
        towers.qwen3_vl,
        model_type="qwen3_5_moe",
        sections=(1, 1, 1),
        **QWEN_3_5 | EXPERTS | {"shared_expert_intermediate_size": 23},
    ),
}
# Ollama's files do not state how pixels are normalised, except Qwen's.
PUBLISHED_STATISTICS = {
    "gemma3": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    "mistral": {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as running, pytest.MonkeyPatch.context() as env:
        env.setenv("OLLAMA_MODELS", str(running.store))
        env.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield running


def contents(store):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in store.rglob("*")}


def split_as(folder, pattern):
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bytewise])
    tokenizer.save(path)
    return tokenizer


def older_keys(config):
    """The published configs predate `rope_parameters`, and Ollama reads their keys."""
    rope = config.get("rope_parameters") or {}
    if FULL in rope:
        config["rope_local_base_freq"], rope = rope[SLIDING]["rope_theta"], rope[FULL]
    config["rope_theta"] = rope.get("rope_theta")
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        config["rope_scaling"] = rope | {"type": rope["rope_type"]}
    config.setdefault("num_experts", config.get("num_local_experts"))
    if wide := list(config.get("per_layer_config", {}).values()):
        config["global_head_dim"] = wide[-1]["head_dim"]
        config["num_global_key_value_heads"] = wide[-1].get("num_key_value_heads")
    if kinds := config.get("layers_block_type"):
        letters = {"mlp": "-", "moe": "E", "attention": "*", FULL: "*"}
        config["hybrid_override_pattern"] = "".join(letters.get(kind, "M") for kind in kinds)
        config["num_hidden_layers"] = len(kinds)
        for key in [key for key in config if "expert" in key or "moe" in key]:
            config[key] = config[key] if "moe" in kinds else None


def create(ollama, model, split=LLAMA_3_SPLIT):
    """Has Ollama convert a folder, whose weights first become those that F16 holds."""
    for tensor in model.reference.state_dict().values():
        tensor.copy_(tensor.half())
    edit_tensors(
        model.folder,
        lambda stored: {
            k: t.half().float() if t.is_floating_point() else t for k, t in stored.items()
        },
    )
    if split:  # one that Ollama knows
        split_as(model.folder, split)
    config = json.loads((path := model.folder / "config.json").read_text())
    older_keys(config.get("text_config", config))
    path.write_text(json.dumps(config).replace('{"__float__": "Infinity"}', "1e30"))
    name = model.folder.parent.name.replace("test_", "")
    ollama.create(name, f"FROM {model.folder}")
    return name


def text_model(tmp_path, name, **settings):
    settings = json.loads(json.dumps(TEXT_MODELS.get(name, {}) | settings, default=str))
    settings = {key: ... if value == "Ellipsis" else value for key, value in settings.items()}
    return tiny_model(tmp_path / "m", name.split()[0], **{"num_key_value_heads": 2} | settings)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_logits_are_those_of_transformers(ollama, tmp_path, name):
    model = text_model(tmp_path, name)
    stored = create(ollama, model)
    assert relative_error(logits_of(stored), model.logits) < 1e-4
    if name in ("olmo3", "glm4_moe_lite", "qwen3_next"):  # which we file under other names
        assert relative_error(logits_of(stored, quantize="f32"), model.logits) < 1e-4


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_a_tower_inside_the_file_gives_the_logits_of_transformers(
    ollama, tmp_path, monkeypatch, name
):
    for prefix, statistics in PUBLISHED_STATISTICS.items():
        if name.startswith(prefix):
            monkeypatch.setattr(towers, "STATISTICS", statistics)
    model = IMAGE_MODELS[name](tmp_path / "m")
    if name == "qwen3_vl_moe":  # its experts are published as [inputs, outputs]
        edit_tensors(
            model.folder,
            lambda stored: {
                k: t.mT.contiguous() if ".experts." in k else t for k, t in stored.items()
            },
        )
    stored = create(ollama, model)
    text, images = "Look:\n@\nand then @ tell me.", [noise(45, 70), noise(17, 17, seed=2)]
    _, expected = model.expected(text, images)
    plain = [token for token in IDS if token > 9]  # the first stand for images
    with treadle.load(
        stored, kv_type="f32", threads=1, tokenizer=model.folder, max_image_tokens=70
    ) as loaded:
        assert relative_error(loaded.logits(plain), reference_logits(model.reference, plain)) < 1e-4
        ids = loaded._inputs.token_ids("text", text.replace("@", model.mark), add_special=False)
        # F16 towers run in 16-bit integers.
        assert relative_error(loaded.logits(ids, images=images), expected) < 2e-3
    if name in ("qwen3_vl", "mistral3"):  # a conversion gives the tower a file of its own
        converted = treadle.convert(stored, tmp_path / "m.gguf", "f32", threads=1)
        mmproj = converted.with_name("mmproj-m.gguf")
        assert read_metadata(mmproj)["general.architecture"] == "clip"
        towers_of = (treadle.load_vision_encoder(each, threads=1) for each in (stored, mmproj))
        np.testing.assert_array_equal(*(features(tower, images[0]) for tower in towers_of))


@pytest.mark.filterwarnings("ignore:end token")  # Ollama writes the published vocabulary's ids
def test_gpt_oss(ollama, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 24, "sliding_window": 19}
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2, "experts_per_token": 2}
    rope = YARN | {ORIGINAL: 4096, "truncate": False}
    sizes["max_position_embeddings"] = 16 * 4096
    model = text_model(tmp_path, "gpt_oss", **sizes, **experts, rope_parameters=rope)
    parameters, generator = dict(model.reference.named_parameters()), torch.manual_seed(0)

    def packed(stored):
        for name in [name for name in stored if name.endswith("_proj")]:
            count, inputs, outputs = stored.pop(name).shape
            shape = count, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = torch.randint(120, 123, shape, generator=generator).byte()
            parameters[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return stored

    edit_tensors(model.folder, packed)
    edit_config(model.folder, quantization_config={"quant_method": "mxfp4"})
    name, options = create(ollama, model), {"tokenizer": model.folder}
    assert relative_error(logits_of(name, backend="torch", **options), model.logits) < 1e-4
    # The native kernels multiply MXFP4 weights by activations in int8.
    assert typical_error(logits_of(name, **options), model.logits) < 0.02


def test_a_mixtral_whose_matrices_ollama_mixed_up_is_refused(ollama, tmp_path):
    name = create(ollama, text_model(tmp_path, "mixtral", num_local_experts=3))
    with pytest.raises(treadle.ModelError, match=r"ffn_(up|down)_exps.weight has shape"):
        treadle.load(name)


def test_bert_embeds_as_transformers_does(ollama, tmp_path):
    model = encoders.tiny_encoder(tmp_path / "bert")
    files = {}  # by the API, since the command takes 1_Pooling/config.json for the model's own
    for path in model.folder.rglob("*.*"):
        digest = f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
        ollama.http.post(f"/api/blobs/{digest}", content=path.read_bytes()).raise_for_status()
        files[str(path.relative_to(model.folder))] = digest
    body = {"model": "bert", "files": files, "stream": False}
    ollama.http.post("/api/create", json=body).raise_for_status()
    with treadle.load("bert", threads=1) as loaded:
        assert (
            loaded.tokenizer.encode(encoders.SENTENCE)
            == model.tokenizer.encode(encoders.SENTENCE).ids
        )
        cosines = encoders.cosines(
            np.asarray(loaded.embed(encoders.TEXTS)), model.embed(encoders.TEXTS)
        )
    assert cosines.min() > 1 - 1e-5


def test_gemmas_sentencepiece_keeps_its_spaces_and_its_own_symbols(ollama, tmp_path):
    model = text_model(tmp_path, "gemma3_text", vocab_size=430)
    for path in model.folder.glob("tokenizer*"):
        path.unlink()
    reference = gemma.save_gemma_pieces(model.folder, ["<start_of_turn>", "<start_of_image>"])
    ours = treadle.load_tokenizer(create(ollama, model, None))
    for text in ["<start_of_turn>the\n\n\n<start_of_image> it", "[PAD1]", *corpus(40, 1)]:
        assert ours.encode(text, False) == reference.encode(text), text


def test_gemma_4s_vocabulary_merges(ollama, tmp_path):
    model = towers.gemma4(tmp_path / "m")
    reference = gemma.save_gemma_tokenizer(model.folder, ["<|turn>", "<turn|>"])
    ours = treadle.load_tokenizer(create(ollama, model, None))
    for text in ["<|turn>the\n\n\n it<turn|>", *corpus(40, 1)]:
        assert ours.encode(text) == reference.encode(text), text
        assert ours.decode(ours.encode(text, False)) == text


@pytest.mark.parametrize(
    ("split", "specials"),
    [
        (TEKKEN_SPLIT, ["[INST]", "[/INST]", "[AVAILABLE_TOOLS]"]),
        (O200K_SPLIT, ["<|return|>", "<|constrain|>", "<|channel|>"]),
        # The brackets keep Ollama from knowing the rule, as in its published files.
        (f"({LLAMA_3_SPLIT})", ["|||PHONE_NUMBER|||", "<|endofprompt|>"]),
        (f"({LLAMA_3_SPLIT})", ["<|startoftext|>", "<|tool_list_start|>", "<|tool_call_start|>"]),
    ],
    ids=["tekken", "gpt-oss", "olmo3", "lfm2"],
)
def test_a_splitting_rule_is_known_by_its_control_tokens(ollama, tmp_path, split, specials):
    model = text_model(tmp_path, "ministral3", vocab_size=520)
    reference = split_as(model.folder, split)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    telling = "iPhone doesn't 20245;\n/"  # each rule splits it otherwise
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained.train_from_iterator([*corpus(200), *[telling] * 500], trainer)  # merges across words
    trained.pre_tokenizer = reference.pre_tokenizer
    trained.save(str(model.folder / "tokenizer.json"))
    name = create(ollama, model, None)
    assert locate(name).metadata["tokenizer.ggml.pre"] == "default"
    ours = treadle.load_tokenizer(name)
    for text in [telling.join(specials), *corpus(40, 1)]:
        assert ours.encode(text, False) == trained.encode(text).ids, text


def test_an_adapter_that_ollama_converted(ollama, tmp_path):
    model = text_model(tmp_path, "llama")
    base = create(ollama, model)
    skip = ("lm_head", "q_proj", "k_proj")
    merged = write_adapter(tmp_path / "plain", model.reference, skip=skip)
    write_adapter(tmp_path / "scrambled", model.reference)
    for name in ("plain", "scrambled"):
        folder = tmp_path / name  # the command sends no file of the usual name
        (folder / "adapter_model.safetensors").rename(folder / "model.safetensors")
        ollama.create(name, f"FROM {base}\nADAPTER {folder}")
    assert relative_error(logits_of("plain"), reference_logits(merged, IDS)) < 2e-3  # in F16
    with pytest.raises(treadle.ModelError, match="Ollama's converter has scrambled"):
        treadle.load("scrambled")


def test_a_modelfile_on_a_local_gguf_is_honoured_and_the_store_unchanged(ollama, tiny, tiny_gguf):
    modelfile = f'''FROM {tiny_gguf}
SYSTEM """Be brief."""
MESSAGE user Hi
MESSAGE assistant Ho
PARAMETER temperature 0
PARAMETER num_predict 12
PARAMETER num_ctx 200
PARAMETER repeat_penalty 1.5
PARAMETER repeat_last_n -1
'''
    ollama.create("Me/Tiny:V1", modelfile)
    before = contents(ollama.store)
    turns = ("system", "Be brief."), ("user", "Hi"), ("assistant", "Ho"), ("user", "Why?")
    messages = [{"role": role, "content": text} for role, text in turns]
    with treadle.load("me/tiny:v1", threads=1, kv_type="f32") as model:
        assert model.config.context == 200
        reply = model.chat(messages[-1:])
    prompt = AutoTokenizer.from_pretrained(tiny.folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert reply.token_ids == reference_greedy(tiny.reference, prompt, 12, repetition_penalty=1.5)
    [listed] = [m for m in ollama.http.get("/api/tags").json()["models"] if "Tiny" in m["name"]]
    [stored] = [m for m in ollama_store.models() if m.name == listed["name"]]
    assert (stored.digest, stored.size) == (listed["digest"], listed["size"])
    assert contents(ollama.store) == before
