"""Beam search on sessions. Forks share their history's pages, so a beam costs one token a step.

python examples/beam_search.py [MODEL]
"""

import sys

import numpy as np

import treadle


def beam_search(model, prompt, width=4, length=8):
    """The likeliest continuations that were found, best first, as (logprob, token ids)."""
    root = model.session()
    beams = [(0.0, [], root, root.feed(prompt))]
    for _ in range(length):
        candidates = []
        for score, tokens, session, logits in beams:
            logprobs = logits.astype(float) - np.logaddexp.reduce(logits.astype(float))
            for token in np.argsort(-logprobs)[:width].tolist():
                candidates.append((score + logprobs[token], [*tokens, token], session))
        beams = []
        for score, tokens, parent in sorted(candidates, key=lambda each: -each[0])[:width]:
            fork = parent.fork()
            beams.append((score, tokens, fork, fork.feed(tokens[-1:])))
    return [(score, tokens) for score, tokens, *_ in beams]


if __name__ == "__main__":
    model = treadle.load(*sys.argv[1:2])
    for score, tokens in beam_search(model, "The best way to learn is"):
        print(f"{score:7.2f} {model.tokenizer.decode(tokens)!r}")
