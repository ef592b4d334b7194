"""KL divergence against size: calibrated files beside llama.cpp's with an importance matrix.

python -m benchmarks.calibration [--models 360M ...] [--recipes q4_k_m ...] [--chart FILE]

Both quantisers see the same text, and each of our files is no larger than llama.cpp's. Every step's
result stays in Treadle's cache folder, so a run goes on from where the last one stopped.
"""

import argparse
import json
import math
import multiprocessing
import re
import time
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

import treadle
from benchmarks.chart import COLOURS
from benchmarks.corpus import texts
from benchmarks.importance import peer_importance
from benchmarks.rounds import heading, row
from tests.support.peer import mean_kl, peer_logits, peer_quantize
from treadle.checkpoints import locate
from treadle.conversion import RECIPES
from treadle.conversion.cache import cache_folder
from treadle.conversion.converter import plan_file
from treadle.conversion.tuning import Tuning, measured
from treadle.conversion.writer import write_gguf
from treadle.system.atomic import atomic_file

FOLDER = cache_folder() / "benchmarks" / "calibration"
TOKENS = {"360M": (8192, 4096), "1.7B": (4096, 2048)}  # to calibrate on, and held out
SIDES = "Treadle", "llama.cpp"
WINDOW = 512


class Contest:
    """One SmolLM2 model's files."""

    def __init__(self, name, threads):
        self.name, self.threads = name, threads
        wanted = ["*.json", "model.safetensors"]
        self.source = snapshot_download(
            f"HuggingFaceTB/SmolLM2-{name}-Instruct", allow_patterns=wanted
        )
        self.tokenizer = treadle.load_tokenizer(self.source)
        self.calibration, self.held_out = self.path("calibration.txt"), self.path("held-out.txt")
        if not self.held_out.exists():
            paths = self.calibration, self.held_out
            for path, text, count in zip(paths, texts(FOLDER), TOKENS[name], strict=True):
                path.write_text(self.tokenizer.decode(self.tokenizer.encode(text)[:count]))

    def path(self, *parts):
        return FOLDER / "-".join([self.name, *parts])

    def file(self, side, recipe):
        return self.path(side, f"{recipe}.gguf")

    def cached(self, name, make):
        """`make` writes a file, which gets its name only when it is whole."""
        if not (path := self.path(name)).exists():
            make(partial_path := self.path("partial", name))
            partial_path.rename(path)
        return path

    def make_theirs(self, recipe):
        def importance(path):
            np.savez(path, **peer_importance(floats(), self.calibration.read_text(), self.threads))

        def floats():
            return self.cached("f16.gguf", lambda path: treadle.convert(self.source, path, "f16"))

        def quantize(path):
            squares = dict(np.load(self.cached("importance.npz", importance)))
            peer_quantize(floats(), path, recipe, squares, self.threads)

        self.cached(f"llama.cpp-{recipe}.gguf", quantize)

    def result(self, side, recipe, engine):
        """A file's size, and its mean KL divergence in each window of the held-out text."""
        ids = self.tokenizer.encode(self.held_out.read_text())
        windows = [ids[at : at + WINDOW] for at in range(0, len(ids) - WINDOW + 1, WINDOW)]

        def logits(source):
            with treadle.load(
                source, device="cpu", threads=self.threads, context=WINDOW + 1
            ) as model:
                yield from map(model.logits, windows)

        def judge(path):
            floats = self.cached("logits.npy", lambda to: np.save(to, list(logits(self.source))))
            file = self.file(side, recipe)
            run = logits(file) if engine == "Treadle" else map(partial(peer_logits, file), windows)
            each = list(map(mean_kl, np.load(floats, "r"), run))
            path.write_text(json.dumps({"bytes": file.stat().st_size, "kl": each}))

        return json.loads(self.cached(f"{side}-{recipe}-in-{engine}.json", judge).read_text())


def make_ours(name, threads, recipes):
    """The steps of `convert --size --calibration`, with one measurement for all the sizes."""
    contest = Contest(name, threads)
    files, sizes = (
        locate(contest.source),
        [contest.file("llama.cpp", r).stat().st_size for r in recipes],
    )
    tuning = Tuning.of(
        contest.file("Treadle", recipes[0]), contest.calibration, None, None, min(sizes)
    )
    with measured(files, plan_file(files, RECIPES["q8_0"]), tuning, threads, None) as found:
        for recipe, size in zip(recipes, sizes, strict=True):
            plan, path = found.fitted(replace(tuning, size=size)), contest.file("Treadle", recipe)
            write_gguf(partial(atomic_file, path), plan.metadata, plan.exports, threads, None)
            # `ru_maxrss` would start from the parent's.
            peak = (
                int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
            )
            print(f"{path.name}: {time.process_time():.0f} CPU s so far, peak {peak:,.0f} MiB")


def draw_curves(results):
    """An SVG panel for each model, from {model: {side: [(MB, KL), ...]}}."""
    parts = []

    def text(x, y, words, anchor="middle", fill="#767f8a"):
        place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{fill}"'
        parts.append(f"<text {place}>{escape(words)}</text>")

    for index, (model, curves) in enumerate(results.items()):
        left = 60 + 360 * index
        sizes, divergences = zip(
            *(point for each in curves.values() for point in each), strict=True
        )
        across = partial(
            np.interp, xp=[min(sizes) * 0.97, max(sizes) * 1.03], fp=[left, left + 280]
        )
        ends = [math.log(min(divergences) / 1.4), math.log(max(divergences) * 1.4)]
        up = partial(np.interp, xp=ends, fp=[260, 40])
        text(left + 140, 20, f"SmolLM2-{model}: KL divergence by size in MB")
        for tick in (digit / 10**power for power in range(4) for digit in (1, 2, 5)):
            if ends[0] < math.log(tick) < ends[1]:
                y = up(math.log(tick))
                parts.append(f'<path d="M{left} {y:.0f}h280" stroke="#767f8a" opacity="0.3"/>')
                text(left - 6, y + 4, f"{tick:g}", "end")
        for size, _ in curves["llama.cpp"]:
            text(across(size), 280, f"{size:,.0f}")
        for line, (side, colour) in enumerate(zip(SIDES, COLOURS, strict=False)):
            points = [(across(size), up(math.log(kl))) for size, kl in sorted(curves[side])]
            route = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
            parts.append(
                f'<polyline points="{route}" fill="none" stroke="{colour}" stroke-width="2"/>'
            )
            parts += [
                f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>' for x, y in points
            ]
            text(left + 280, 66 - 18 * line, side, "end", colour)
    width = 360 * len(results)
    size = f'width="{width}" height="290" viewBox="0 0 {width} 290"'
    style = 'font-family="system-ui, sans-serif" font-size="13"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--recipes", nargs="+", default=["q4_k_m", "q3_k_m"])
    parser.add_argument("--judge", choices=SIDES, default="Treadle", help="what runs the files")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    rows, results = [], {}
    for name in arguments.models:
        contest, results[name] = Contest(name, arguments.threads), {side: [] for side in SIDES}
        for recipe in arguments.recipes:
            contest.make_theirs(recipe)
        if missing := [r for r in arguments.recipes if not contest.file("Treadle", r).exists()]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # for its own peak memory
                pool.apply(make_ours, (name, arguments.threads, missing))
        for recipe in arguments.recipes:
            ours, theirs = (contest.result(side, recipe, arguments.judge) for side in SIDES)
            for side, each in zip(SIDES, (ours, theirs), strict=True):
                results[name][side].append((each["bytes"] / 1e6, np.mean(each["kl"])))
            (our_mb, our_kl), (their_mb, their_kl) = (results[name][side][-1] for side in SIDES)
            ratios = np.divide(ours["kl"], theirs["kl"])
            cells = f"{our_mb:,.2f}", f"{their_mb:,.2f}", f"{our_kl:.4f}", f"{their_kl:.4f}"
            spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
            rows.append(row(name, recipe.upper(), *cells, f"{our_kl / their_kl:.2f}", spread))
    columns = "MB", "llama.cpp's MB", "KL", "llama.cpp's KL", "Ratio", "By window"
    print(heading("Model", "Size of", *columns), *rows, sep="\n")
    if arguments.chart:
        arguments.chart.write_text(draw_curves(results))


if __name__ == "__main__":
    main()
