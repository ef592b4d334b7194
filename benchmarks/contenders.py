"""The engines under test. Each `run` gives (seconds to the first tokens, seconds after them).

A contender has a list of `settings`, of which the benchmark finds the fastest for each measure.
A `decoder` reads the prompt once, and gives a function that times decoding from there.
"""

import itertools
import os
import subprocess
import sys
import time
from importlib.metadata import version

import numpy as np

import treadle
from treadle.checkpoints.gguf_file import read_metadata
from treadle.cli.bench import time_workload

_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def give_peers_huge_pages():
    """Treadle asks for them itself. Peers use malloc, which is told as a process starts."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if _HUGE_PAGES not in tunables:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{_HUGE_PAGES}".lstrip(":")
        os.execv(sys.executable, sys.orig_argv)


class Treadle:
    """Through the public interface, sampling and text included."""

    settings = (None,)

    def __init__(self, path, threads, **options):
        options = {"prefix_cache": False, "speculate": None} | options
        self.model = treadle.load(path, threads=threads, **options)
        self.model.warmup()

    def run(self, work, setting=None):
        return time_workload(self.model, work)

    def decoder(self, work, setting=None):
        [prompt], session = work.prompts(self.model.config.vocab_size), self.model.session()
        session.feed(prompt)
        seeds = itertools.count()

        def decode():
            options = {"temperature": 0.8, "seed": next(seeds), "ignore_eos": True}
            reply = session.fork().generate(max_new_tokens=work.decode_steps + 1, **options)
            assert reply.cached_tokens == len(prompt) - 1
            return reply.timings.total - reply.timings.time_to_first_token

        return decode


class LlamaCpp:
    """Through `llama_decode` alone. It is fed its tokens, and pays nothing for sampling or text."""

    settings = ("on", "off")  # of flash attention

    def __init__(self, path, threads):
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a mapped file gets no huge pages
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), params)
        self.api, self.threads = llama_cpp, threads
        if not self.model:
            raise ValueError(f"llama.cpp cannot load {path}")

    def __del__(self):
        self.api.llama_model_free(self.model)

    def run(self, work, flash_attention):
        context = _LlamaContext(self, work, flash_attention)
        if not work.decode_steps:  # the first use of buffers would show in a short prefill
            context.prefill()
        return context.prefill(), context.decode()

    def decoder(self, work, flash_attention):
        context = _LlamaContext(self, work, flash_attention)
        context.prefill()

        def decode():
            context.rewind()
            return context.decode()

        return decode


class _LlamaContext:
    """llama.cpp's cache and buffers for one piece of work."""

    def __init__(self, engine, work, flash_attention):
        self.api = api = engine.api
        self.engine, self.work = engine, work  # the model must outlive its context
        self.prompts = work.prompts(
            api.llama_vocab_n_tokens(api.llama_model_get_vocab(engine.model))
        )
        tokens = work.streams * work.prompt_tokens
        params = api.llama_context_default_params()
        params.n_ctx = work.streams * -(-(work.prompt_tokens + work.decode_steps) // 256) * 256
        params.n_batch = max(tokens, params.n_batch)
        params.n_seq_max = work.streams
        params.n_threads = params.n_threads_batch = engine.threads
        params.flash_attn_type = int(flash_attention == "on")
        self.context = api.llama_init_from_model(engine.model, params)
        self.batch = api.llama_batch_init(tokens, 0, 1)

    def __del__(self):
        self.api.llama_batch_free(self.batch)
        self.api.llama_free(self.context)

    def prefill(self):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        start = time.perf_counter()
        self._feed(self.prompts, 0)
        return time.perf_counter() - start

    def rewind(self):
        """To the ends of the prompts. A recurrent model cannot."""
        memory = self.api.llama_get_memory(self.context)
        assert self.api.llama_memory_seq_rm(memory, -1, self.work.prompt_tokens, -1)

    def decode(self):
        depth, start = self.work.prompt_tokens, time.perf_counter()
        for step in range(self.work.decode_steps):
            self._feed([[prompt[step % depth]] for prompt in self.prompts], depth + step)
        return time.perf_counter() - start

    def _feed(self, runs, position):
        batch, row = self.batch, 0
        for sequence, run in enumerate(runs):
            for offset, token in enumerate(run):
                batch.token[row], batch.pos[row] = token, position + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset == len(run) - 1
                row += 1
        batch.n_tokens = row
        assert self.api.llama_decode(self.context, batch) == 0
        self.api.llama_synchronize(self.context)


class OpenVino:
    """OpenVINO GenAI, on the same GGUF file. It is fed token ids, and chooses greedily.

    Each setting is a pipeline of its own, which takes about three times the file's size in memory.
    """

    def __init__(self, path, threads):
        if [int(part) for part in version("openvino-telemetry").split(".")[:2]] < [2026, 5]:
            raise SystemExit("upgrade openvino-telemetry, so that a variable can switch it off")
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # importing openvino would send an event
        import openvino
        import openvino_genai

        self.tensor, self.api, self.path, self.threads = (
            openvino.Tensor,
            openvino_genai,
            path,
            threads,
        )
        self.vocabulary, self.pipelines = len(read_metadata(path)["tokenizer.ggml.tokens"]), {}
        # Where the default is bf16, f32 is the way to its int8 products.
        default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        ways = [("PA", "u8"), ("PA", "f16"), ("SDPA", "f16")]  # of attention, and of the cache
        self.settings = [(*way, kind) for way in ways for kind in sorted({default, "f32"})]

    def run(self, work, setting):
        if setting not in self.pipelines:
            self.pipelines[setting] = self._open(*setting)
        ids = np.array(work.prompts(self.vocabulary))
        if work.prompt_tokens <= 512:  # it compiles kernels for each new shape
            self._generate(setting, ids, min(work.decode_steps + 1, 2))
        return self._generate(setting, ids, work.decode_steps + 1)

    def _open(self, attention, cache, precision):
        options = {
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": precision,
            "KV_CACHE_PRECISION": cache,
            "PERFORMANCE_HINT": "LATENCY",
            "ATTENTION_BACKEND": attention,
        }
        if attention == "PA":
            options["scheduler_config"] = scheduler = self.api.SchedulerConfig()
            scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 8192
        return self.api.LLMPipeline(str(self.path), "CPU", **options)

    def _generate(self, setting, ids, count):
        inputs = self.api.TokenizedInputs(self.tensor(ids), self.tensor(np.ones_like(ids)))
        config = self.api.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        start = time.perf_counter()
        result = self.pipelines[setting].generate(inputs, config)
        seconds, first = time.perf_counter() - start, result.perf_metrics.get_ttft().mean / 1e3
        assert [len(tokens) for tokens in result.tokens] == [count] * len(ids)
        return first, seconds - first


class BatchedBench:
    """Any `llama-batched-bench` program. It too pays nothing for sampling or text."""

    settings = ("on", "off")  # of flash attention

    def __init__(self, command, path, threads):
        self.command = [*command, "-m", path, "-t", threads, "-tb", threads]

    def run(self, work, flash_attention):
        steps = max(work.decode_steps, 1)
        context = work.streams * -(-(work.prompt_tokens + steps) // 256) * 256
        # A short prefill runs twice, as the first use of buffers would show in it.
        prompts = ",".join([str(work.prompt_tokens)] * (1 if work.decode_steps else 2))
        line = [*self.command, "-fa", flash_attention, "-c", context]
        line += ["-npp", prompts, "-ntg", steps, "-npl", work.streams]
        output = self._output(line)
        # PP, TG, B, N_KV, then seconds and speed for the prefill and for the decode
        cells = [row for row in output.splitlines() if row.startswith("|")][-1].split("|")[1:]
        assert [int(cell) for cell in cells[:3]] == [work.prompt_tokens, steps, work.streams]
        prefill, decode = float(cells[5]), float(cells[7])
        return work.streams * work.prompt_tokens / prefill, work.streams * steps / decode

    def _output(self, line):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run([str(word) for word in line], **streams, errors="replace")
        if done.returncode:
            raise SystemExit(f"{line[0]} failed:\n{done.stdout[-2000:]}")
        return done.stdout


class Transformers:
    """In float32: `generate` for one stream, and `generate_batch` for more."""

    settings = (None,)

    def __init__(self, source, threads):
        import torch
        import transformers

        torch.set_num_threads(threads)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def run(self, work, setting=None):
        import torch

        prompts = torch.tensor(work.prompts(self.model.config.vocab_size))
        times = [time.perf_counter()]

        def note_time(ids, scores, **_):
            times.append(time.perf_counter())
            return torch.zeros(len(ids), dtype=torch.bool)

        steps = work.decode_steps + 1
        self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=steps,
            max_new_tokens=steps,
            stopping_criteria=[note_time],
        )
        return times[1] - times[0], times[-1] - times[1]

    def run_batch(self, work):
        """The seconds for all of it."""
        import transformers

        prompts, steps = work.prompts(self.model.config.vocab_size), work.decode_steps + 1
        options = transformers.GenerationConfig(max_new_tokens=steps, eos_token_id=-1)
        # Sized for the work. By default it would spend time on setting most of the memory aside.
        pages = work.streams * -(-(work.prompt_tokens + steps) // 32)
        sizes = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=2 * pages, max_batch_tokens=512
        )
        start = time.perf_counter()
        replies = self.model.generate_batch(
            prompts, options, continuous_batching_config=sizes, progress_bar=False
        )
        assert [len(each.generated_tokens) for each in replies.values()] == [steps] * work.streams
        return time.perf_counter() - start
