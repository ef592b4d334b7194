"""Decoding with drafts on SmolLM2-1.7B-Instruct in Q4_K_M, against none and against llama.cpp.

python -m benchmarks.speculation [ROW...] [--prompts N] [--threads N] [--model NAME]

The rows are edit, json, prose, draft-0.7, draft-greedy and streams. The sides take turns on each
prompt, and a figure is the median of the prompts' ratios. Each prompt has a cache salt of its own,
so no earlier reply helps it. Replies must equal those without drafts.

llama.cpp runs through `llama_decode` and is fed our reply, so it pays nothing for sampling, text or
a grammar. Its speculation is llama-cpp-python's prompt look-up, at whichever setting suits the row
best, or in the draft rows SmolLM2-135M in Q4_0, drafting greedily while it is sure.
"""

import argparse
import itertools
import time
from functools import cache, partial
from statistics import median
from typing import NamedTuple

import numpy as np

import treadle
from benchmarks.contenders import LlamaCpp, give_peers_huge_pages
from benchmarks.models import model_file
from benchmarks.rounds import hardware, heading, ratios, row, spread
from benchmarks.speculation_prompts import EDITS, EXTRACTIONS, PROSE
from treadle.cli.bench import Workload

SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
STREAMS, STREAM_ROUNDS, PROSE_TOKENS = 16, 7, 48
PEER_STEPS = 16  # without drafts its steps are alike, so a few give its speed
PEER_DRAFT, PEER_SURE = 3, 0.5  # the most tokens that its draft model gives, and their least chance


class Job(NamedTuple):
    prompt: str
    options: dict


def prose(temperature):
    options = {"temperature": temperature, "max_new_tokens": PROSE_TOKENS}
    return [Job(prompt, options | {"seed": seed}) for seed, prompt in enumerate(PROSE)]


GREEDY = {"temperature": 0, "max_new_tokens": 64}
JSON = [
    Job(
        f"Extract the facts as JSON.\n\n{text}",
        GREEDY | {"response_format": {"type": "json_schema", "schema": schema}},
    )
    for text, schema in EXTRACTIONS
]
ROWS = {  # a label, the jobs, and `speculate`
    "edit": ("Editing code or text in the prompt", [Job(edit, GREEDY) for edit in EDITS], "auto"),
    "json": ("Extracting JSON under a schema", JSON, "auto"),
    "prose": ("Free prose at 0.7", prose(0.7), "auto"),
    "draft-0.7": ("Free prose with the 135M as draft, at 0.7", prose(0.7), treadle.DEFAULT_MODEL),
    "draft-greedy": ("Free prose with the 135M as draft, greedy", prose(0), treadle.DEFAULT_MODEL),
    "streams": (f"{STREAMS} streams of prose at 0.7", prose(0.7)[:STREAMS], "auto"),
}


def messages(job):
    return [SYSTEM, {"role": "user", "content": job.prompt}]


class PeerSequence:
    """One sequence in a llama.cpp context, which keeps what it has computed of a common prefix."""

    def __init__(self, engine):
        self.api = api = engine.api
        params = api.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 512, engine.threads, engine.threads
        self.engine, self.context = engine, api.llama_init_from_model(engine.model, params)
        self.batch, self.tokens = api.llama_batch_init(512, 0, 1), []
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(engine.model))

    def compute(self, tokens, logit_rows=1):
        """Computes the last `logit_rows` tokens and any new ones. Gives the last one's logits."""
        api, batch, first = self.api, self.batch, len(tokens) - logit_rows
        pairs = zip(self.tokens, tokens[:first], strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, kept, -1)
        for at, position in enumerate(range(kept, len(tokens))):
            batch.token[at], batch.pos[at] = tokens[position], position
            batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = 1, 0, position >= first
        batch.n_tokens, self.tokens = len(tokens) - kept, tokens
        assert api.llama_decode(self.context, batch) == 0
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), [self.vocab_size])

    def speed(self, prompt, reply, draft):
        """Tokens a second, from the reply's first to its last."""
        self.compute(prompt)
        start = time.perf_counter()
        for known, guesses in steps(prompt, reply, draft):
            self.compute(known + guesses, 1 + len(guesses))
        return (len(reply) - 1) / (time.perf_counter() - start)

    def draft(self, known):
        guesses = []
        while len(guesses) < PEER_DRAFT:
            logits = self.compute(known + guesses)
            if 1 / np.exp(logits - logits.max()).sum() < PEER_SURE:
                break
            guesses.append(int(logits.argmax()))
        return guesses

    @cache  # noqa: B019 (it lasts as long as the program)
    def step_seconds(self, rows):
        times = []
        for _ in range(3):  # the first computes the context too
            start = time.perf_counter()
            self.compute(list(range(100, 132 + rows)), rows)
            times.append(time.perf_counter() - start)
        return min(times)


def steps(prompt, reply, draft):
    """For each step that gives this reply, the known tokens and the draft after them."""
    done = 1
    while done < len(reply):
        known = prompt + reply[:done]
        guesses = draft(known)[: len(reply) - done - 1]
        yield known, guesses
        right = [guess == token for guess, token in zip(guesses, reply[done:], strict=False)]
        done += [*right, False].index(False) + 1


def best_look_up(peer, prompt, reply):
    """The look-up that would give this reply soonest, by the peer's own step times."""
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    def look_up(ngram, count, known):
        return LlamaPromptLookupDecoding(ngram, count)(np.array(known, np.intc)).tolist()

    def seconds(draft):
        return sum(peer.step_seconds(1 + len(g)) for _, g in steps(prompt, reply, draft))

    settings = itertools.product((2, 4), (1, 2, 3, 7, 11))
    return min((partial(look_up, *setting) for setting in settings), key=seconds)


class Sides:
    """The engines, and the runs without drafts, which rows share."""

    def __init__(self, path, threads):
        self.model = cache(lambda speculate: self._load(path, threads, speculate))
        self.llama = LlamaCpp(path, threads)
        self.peer = PeerSequence(self.llama)
        self.peer_draft = cache(lambda: PeerSequence(LlamaCpp(model_file("smol-q4_0"), threads)))
        self._salts = map(str, itertools.count())

    @staticmethod
    def _load(path, threads, speculate):
        model = treadle.load(path, threads=threads, context=1024, speculate=speculate)
        model.generate("Warm", max_new_tokens=4, ignore_eos=True, cache_salt="warm")
        return model

    def chat(self, speculate, job):
        model = self.model(speculate)
        time.sleep(0.05)  # lets the other engine's threads fall asleep
        return model.chat(messages(job), cache_salt=next(self._salts), **job.options)

    def one_stream(self, index, names):
        """For these rows' prompts at an index: our speed, and those of the three other sides."""
        plain, peer_speeds, speeds = {}, {}, {}
        for name in names:
            _, jobs, speculate = ROWS[name]
            job = jobs[index]
            key = repr(job)
            if key not in plain and index % 2:
                plain[key] = self.chat(None, job)
            ours = self.chat(speculate, job)
            if key not in plain:
                plain[key] = self.chat(None, job)
            reply = ours.token_ids
            assert reply == plain[key].token_ids, job.prompt
            model = self.model(None)
            prompt = model.tokenizer.encode(model.render_chat(messages(job)))
            assert len(prompt) == ours.prompt_tokens
            if job.prompt not in peer_speeds:
                first = reply[: PEER_STEPS + 1]
                peer_speeds[job.prompt] = self.peer.speed(prompt, first, lambda _: [])
            is_look_up = speculate == "auto"
            draft = (
                best_look_up(self.peer, prompt, reply) if is_look_up else self.peer_draft().draft
            )
            speeds[name] = (
                ours.timings.tokens_per_second,
                plain[key].timings.tokens_per_second,
                peer_speeds[job.prompt],
                max(self.peer.speed(prompt, reply, draft), peer_speeds[job.prompt]),
            )
        return speeds

    def streams(self, index):
        """The tokens a second of all streams together, from when the last has begun."""
        jobs, speeds, replies = ROWS["streams"][1], {}, {}
        for speculate in (None, "auto")[:: -1 if index % 2 else 1]:
            outs = replies[speculate] = self.model(speculate).generate_batch(
                [messages(job) for job in jobs],
                cache_salt=next(self._salts),
                record_timestamps=True,
                **jobs[0].options | {"seed": index},
            )
            start = max(out.timestamps[0] for out in outs)
            later = [at for out in outs for at in out.timestamps if at > start]
            speeds[speculate] = len(later) / (max(later) - start)
        assert [out.token_ids for out in replies[None]] == [o.token_ids for o in replies["auto"]]
        work = Workload(streams=len(jobs), prompt_tokens=16, decode_steps=PEER_STEPS // 2)
        seconds = min(self.llama.run(work, setting)[1] for setting in self.llama.settings)
        return speeds["auto"], speeds[None], work.streams * work.decode_steps / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--model", default="smol1.7b-q4_k_m")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    give_peers_huge_pages()
    names, sides = args.rows or list(ROWS), Sides(model_file(args.model), args.threads)
    print(hardware(args.threads))
    against = "ourselves without drafts", "llama.cpp's default", "llama.cpp's best speculation"
    print(heading("Work", "Tokens a second", *(f"Against {side}" for side in against)), flush=True)

    def show(name, runs):
        ours, *others = zip(*runs, strict=True)
        cells = [spread(ratios(ours, other)) for other in others] + [""] * (3 - len(others))
        print(row(ROWS[name][0], f"{median(ours):.1f}", *cells), flush=True)

    for group in (["edit"], ["json"], ["prose", "draft-0.7", "draft-greedy"]):
        chosen = [name for name in group if name in names]
        runs = [sides.one_stream(index, chosen) for index in range(args.prompts)]
        for name in chosen:
            show(name, [run[name] for run in runs])
    if "streams" in names:
        show("streams", [sides.streams(index) for index in range(min(STREAM_ROUNDS, args.prompts))])


if __name__ == "__main__":
    main()
