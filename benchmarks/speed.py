"""Times Treadle in turn with llama.cpp and other peers, on the same file and threads.

python -m benchmarks.speed [MODEL ...] [--peer "NAME=PATH/llama-batched-bench FLAGS"] [--write DOC]

`--against llama.cpp OpenVINO` adds OpenVINO GenAI, which needs `pip install openvino-genai`.
"""

import argparse
import re
import shlex
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path
from statistics import median

import llama_cpp

from benchmarks.chart import draw_chart
from benchmarks.contenders import BatchedBench, LlamaCpp, OpenVino, Treadle, give_peers_huge_pages
from benchmarks.models import model_file
from benchmarks.rounds import alternate, hardware, heading, ratios, row, spread
from treadle.cli.bench import STANDARD_WORKLOADS
from treadle.system.machine import default_threads

PEERS = {"llama.cpp": LlamaCpp, "OpenVINO": OpenVino}


def compare(name, args):
    path = model_file(name)
    peers = {peer: PEERS[peer](path, args.threads) for peer in args.against}
    for peer, _, command in (each.partition("=") for each in args.peer):
        peers[peer] = BatchedBench(shlex.split(command), path, args.threads)
    contenders = {"Treadle": Treadle(path, args.threads, mmap=args.mmap), **peers}

    lines = [heading("Tokens per second", *contenders, *(f"Ratio to {peer}" for peer in peers))]
    print(f"\n{name}, {path.stat().st_size / 1e6:,.0f} MB\n\n{lines[0]}")
    results = {}
    for index in args.work:
        for measure, speeds in alternate(
            contenders, STANDARD_WORKLOADS[index], args.rounds
        ).items():
            results[measure] = {engine: median(each) for engine, each in speeds.items()}
            cells = [f"{speed:,.1f}" for speed in results[measure].values()]
            cells += [spread(ratios(speeds["Treadle"], speeds[peer])) for peer in peers]
            lines.append(row(measure, *cells))
            print(lines[-1], flush=True)
    return lines, results


def write(page, name, text):
    """Replaces what stands between the page's two marks for this model."""
    marked = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    content, found = marked.subn(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text())
    if not found:
        raise SystemExit(f"{page} has no <!-- {name} --> mark")
    page.write_text(content)


def command_line():
    """With a peer's program by its name alone."""
    words = [re.sub(r"=\S*/", "=", word) for word in sys.argv[1:]]
    return f"python -m benchmarks.speed {shlex.join(words)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["1b-q4_k_m"], help="see benchmarks/models.py")
    parser.add_argument("--against", nargs="*", choices=PEERS, default=["llama.cpp"])
    parser.add_argument("--peer", action="append", default=[])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--work",
        type=int,
        nargs="+",
        default=range(len(STANDARD_WORKLOADS)),
        help="0: prefill of 512; 1, 2 and 3: 1, 4 and 16 streams; 4: prefill of 4,096, and decode",
    )
    parser.add_argument("--mmap", action="store_true", help="run Treadle from the mapped file")
    parser.add_argument(
        "--write", type=Path, help="a page to put the table in, with a chart beside it"
    )
    args = parser.parse_args()
    machine = hardware(args.threads)
    print(machine)
    features = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    peer = f"llama-cpp-python {llama_cpp.__version__} with {', '.join(features)}"
    if "OpenVINO" in args.against:
        peer += f"; OpenVINO GenAI {version('openvino-genai')}"
    print(peer)
    for name in args.models:
        lines, results = compare(name, args)
        if args.write:
            method = textwrap.fill(f"{machine}; {peer}.", 100)
            write(
                args.write,
                name,
                "\n".join([*lines, "", method, "", "```sh", command_line(), "```"]),
            )
            args.write.with_name(f"{name}.svg").write_text(
                draw_chart(results, f"{name}: {machine}")
            )


if __name__ == "__main__":
    give_peers_huge_pages()
    main()
