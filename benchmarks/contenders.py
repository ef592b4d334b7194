"""The engines under test. Each `run` gives (seconds to the first tokens, seconds after them)."""

import time

import llama_cpp
import numpy as np

import treadle


class Treadle:
    """Through the public interface, sampling and text included."""

    def __init__(self, path, threads, **options):
        self.model = treadle.load(path, threads=threads, **options)

    def run(self, prompts, new_tokens):
        start = time.perf_counter()
        replies = self.model.generate_batch(
            prompts, max_new_tokens=new_tokens, temperature=0.8, seed=0, ignore_eos=True
        )
        assert all(len(reply.token_ids) == new_tokens for reply in replies)
        first = max(reply.timings.time_to_first_token for reply in replies)
        return first, time.perf_counter() - start - first


class LlamaCpp:
    """Through `llama_decode` alone. It is fed its tokens, and pays nothing for sampling or text."""

    def __init__(self, path, threads):
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), params)
        self.threads = threads

    def run(self, prompts, new_tokens, flash_attention):
        tokens = sum(map(len, prompts))
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = len(prompts) * -(-(len(prompts[0]) + new_tokens) // 256) * 256
        params.n_batch = max(tokens, params.n_batch)
        params.n_seq_max = len(prompts)
        params.n_threads = params.n_threads_batch = self.threads
        params.flash_attn_type = int(flash_attention)
        context = llama_cpp.llama_init_from_model(self.model, params)
        batch = llama_cpp.llama_batch_init(tokens, 0, 1)

        def decode(runs, position):
            row = 0
            for sequence, run in enumerate(runs):
                for offset, token in enumerate(run):
                    batch.token[row], batch.pos[row] = token, position + offset
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                    batch.logits[row] = offset == len(run) - 1
                    row += 1
            batch.n_tokens = row
            assert llama_cpp.llama_decode(context, batch) == 0
            llama_cpp.llama_synchronize(context)

        try:
            decode(prompts, 0)  # the first use of a context's buffers is slower
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
            start = time.perf_counter()
            decode(prompts, 0)
            first = time.perf_counter() - start
            for step in range(new_tokens - 1):
                decode([[prompt[step % len(prompt)]] for prompt in prompts], len(prompts[0]) + step)
            return first, time.perf_counter() - start - first
        finally:
            llama_cpp.llama_batch_free(batch)
            llama_cpp.llama_free(context)


def random_prompts(streams, length, vocabulary):
    return np.random.default_rng(0).integers(100, vocabulary, (streams, length)).tolist()
