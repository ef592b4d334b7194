"""Checks and times the torch back end beside Transformers. See benchmarks/machine.py."""

import copy
import gc
import time
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import transformers

import treadle
from benchmarks import models
from tests.support.references import restore_weights
from tests.support.tiny import save_tokenizer


class Work(NamedTuple):
    shape: dict
    dtype: str
    requests: int
    prompt_lengths: tuple[int, int]
    new_tokens: int
    probe_bytes: int  # for the bandwidth; far more than the card's cache


def shape(layers, width, mlp, heads, kv_heads, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


SIZES = models.LAYERS, models.WIDTH, models.MLP, models.HEADS, models.KV_HEADS, models.VOCABULARY
REAL = Work(shape(*SIZES), "bf16", 256, (32, 768), 128, 2**31)
TINY = Work(shape(1, 256, 256, 4, 2, 288), "f32", 4, (4, 24), 4, 2**20)
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
RECIPE = "q4_k_m"
SWITCHES = [
    {"overlap": False},
    {"decode_graphs": False},
    {"prefill_graphs": False},
    {"device_sampling": False},
    {"persistent_buffers": False},
    {"kernels": "plain"},
]


def prompts_of(work, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(*work.prompt_lengths, work.requests)
    return [random.integers(3, work.shape["vocab_size"], n).tolist() for n in lengths]


def save_model(folder, work, device):
    """Gives the model in `work.dtype`, and the same weights in float32."""
    config = transformers.LlamaConfig(
        **work.shape, max_position_embeddings=2048, tie_word_embeddings=True, rms_norm_eps=1e-5
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[work.dtype])
    model.eval().requires_grad_(False).save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)
    return model, copy.deepcopy(model).float()


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def bandwidth(device, size):
    """Bytes a second, reading memory in order: the best of a sum and of a copy's two directions."""
    source = torch.ones(size // 4, device=device)
    target, best = torch.empty_like(source), 0.0
    for work, passes in ((source.sum, 1), (lambda: target.copy_(source), 2)) * 3:
        started = time.perf_counter()
        for _ in range(10):
            work()
        target[0].item()  # waits for the device
        best = max(best, 10 * passes * size / (time.perf_counter() - started))
    return best


class Referee:
    """Treadle may stray from float32 three times as far as Transformers does in the same type."""

    def __init__(self, model, exact, work):
        self.exact, self._prompt = exact, prompts_of(work, 0)[0]
        expected = self._logits(exact, self._prompt)
        own_error = np.abs(self._logits(model, self._prompt) - expected).max()
        self.allowed = max(3 * own_error, 1e-4 * np.abs(expected).max())

    def error(self, model):
        """The largest, in a prompt's logits and in the logprobs of the decode steps after it."""
        out = model.generate(self._prompt, max_new_tokens=8, ignore_eos=True, seed=0, logprobs=0)
        count = len(self._prompt)
        expected = self._logits(self.exact, self._prompt + out.token_ids[:-1])
        logprobs = torch.tensor(expected[count - 1 :]).double().log_softmax(-1).numpy()
        decoded = [
            e.logprob - row[e.token_id] for e, row in zip(out.logprobs, logprobs, strict=True)
        ]
        prefilled = model.logits(self._prompt) - expected[:count]
        return np.abs(np.append(prefilled, decoded)).max()

    @staticmethod
    def _logits(model, ids):
        return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu().numpy()


def time_treadle(model, work):
    """New tokens a second: of one stream after its first token, and of all the requests."""
    options = {"max_new_tokens": work.new_tokens, "temperature": 0, "ignore_eos": True}
    streams = [model.generate(list(range(3, 19)), **options) for _ in range(3)]
    model.generate_batch(prompts_of(work, 1)[:32], **options | {"max_new_tokens": 2})
    prompts, started = prompts_of(work, 2), time.perf_counter()
    outs = model.generate_batch(prompts, **options)
    seconds = time.perf_counter() - started
    single = median(out.timings.tokens_per_second for out in streams)
    return single, count_tokens([out.token_ids for out in outs], work) / seconds


def time_transformers(model, work):
    """The second call finds its cache allocated and its graphs captured, as ours are."""
    config = transformers.GenerationConfig(
        max_new_tokens=work.new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    sizes = {"num_blocks": 16, "max_batch_tokens": 64} if work is TINY else {}
    batching = transformers.ContinuousBatchingConfig(**sizes)
    try:
        for seed in (1, 2):
            prompts, started = prompts_of(work, seed), time.perf_counter()
            outs = model.generate_batch(prompts, config, batching, persistent_manager=True)
            seconds = time.perf_counter() - started
    finally:
        model.destroy_cached_continuous_batching_manager()
    return count_tokens([out.generated_tokens for out in outs.values()], work) / seconds


def count_tokens(replies, work):
    if [len(reply) for reply in replies] != [work.new_tokens] * work.requests:
        raise SystemExit("some requests failed or ended early, so the timing means nothing")
    return work.requests * work.new_tokens


def run(folder, device, seconds):
    """Prints a table, and gives the names of the rows whose results were wrong."""
    transformers.logging.disable_progress_bar()
    deadline, work = time.monotonic() + seconds, TINY if device == "cpu" else REAL
    name = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    speed = bandwidth(device, work.probe_bytes)
    model, exact = save_model(folder / "model", work, device)
    referee = Referee(model, exact, work)
    release_memory()
    theirs = time_transformers(model, work)
    del model
    print(f"{name}, {speed / 1e9:,.0f} GB/s, torch {torch.__version__}, {work.dtype}")
    print(f"Transformers {transformers.__version__}, generate_batch: {theirs:,.0f} tokens/s")
    print(f"Allowed error: {referee.allowed:.2g}\n")
    print(f"| | Error | 1 stream | Of the ceiling | {work.requests} requests | To Transformers |")
    print("|---|---|---|---|---|---|")
    wrong = []

    def row(label, source, **options):
        if time.monotonic() > deadline:
            print(f"| {label} | skipped: raise --seconds | | | | |")
            return
        release_memory()
        common = {"backend": "torch", "device": device, "dtype": work.dtype, "prefix_cache": False}
        common["speculate"] = None
        if work is TINY:
            common |= {"kv_type": "f32", "threads": 1}
        with treadle.load(source, **common | options) as ours:
            error, (single, batch) = referee.error(ours), time_treadle(ours, work)
        if not error <= referee.allowed:
            wrong.append(label)
        # A decode step reads every weight once, and the head is the embedding.
        ceiling = (
            speed / (source if source.is_file() else source / "model.safetensors").stat().st_size
        )
        cells = f"{error:.2g}", f"{single:,.0f}", f"{single / ceiling:.0%}", f"{batch:,.0f}"
        print(f"| {label} | {' | '.join(cells)} | {batch / theirs:.2f}x |", flush=True)

    row("Defaults", folder / "model")
    for switch in SWITCHES:
        [(option, value)] = switch.items()
        row(f"{option}={value!r}", folder / "model", **switch)
    quantised = folder / f"{RECIPE}.gguf"
    if time.monotonic() < deadline:
        treadle.convert(folder / "model", quantised, RECIPE)
        restore_weights(referee.exact, quantised)
    row(RECIPE, quantised)
    return wrong
