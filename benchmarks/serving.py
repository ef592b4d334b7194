"""Times concurrent HTTP streams in turn with the same batch in this process.

python -m benchmarks.serving [MODEL ...]    such as smol-q8_0, or any source
"""

import argparse
import json
import re
import selectors
import socket
import time
from contextlib import ExitStack
from statistics import median

import treadle
from tests.support.server import Server
from treadle.system.machine import default_threads


def chats(streams):
    return [[{"role": "user", "content": f"Tell story {i} about a loom."}] for i in range(streams)]


def in_process(model, streams, tokens):
    start = time.perf_counter()
    outs = model.generate_batch(chats(streams), max_new_tokens=tokens, ignore_eos=True, seed=1)
    return sum(len(out.token_ids) for out in outs) / (time.perf_counter() - start)


def over_http(port, streams, tokens):
    """The client shares the server's cores, so it only collects bytes while the clock runs."""
    options = {"max_tokens": tokens, "ignore_eos": True, "seed": 1, "stream": True}
    options["stream_options"] = {"include_usage": True}
    replies = [bytearray() for _ in range(streams)]
    start = time.perf_counter()
    with ExitStack() as connections, selectors.DefaultSelector() as selector:
        for messages, reply in zip(chats(streams), replies, strict=True):
            body = json.dumps({"messages": messages, **options})
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(
                "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            selector.register(connection, selectors.EVENT_READ, reply)
        while selector.get_map():
            for key, _ in selector.select():
                if data := key.fileobj.recv(2**16):
                    key.data.extend(data)
                else:
                    selector.unregister(key.fileobj)
    seconds = time.perf_counter() - start
    counts = [re.search(rb'"completion_tokens":(\d+)', reply) for reply in replies]
    if not all(counts):
        raise SystemExit(f"a stream failed: {replies[counts.index(None)][-300:].decode()}")
    return sum(int(count[1]) for count in counts) / seconds


def compare(name, args):
    source = name
    if re.fullmatch(r"(smol|1b)-\w+", name):
        from benchmarks.models import model_file  # needs llama.cpp

        source = model_file(name)
    flags = "--threads", args.threads, "--kv-cache-mib", 512, "--no-prefix-cache"
    with (
        treadle.load(source, threads=args.threads, kv_cache_mib=512, prefix_cache=False) as model,
        Server("-m", source, *flags) as server,
    ):
        port, local, remote = int(server.url.rpartition(":")[2]), [], []
        in_process(model, args.streams, 2)
        over_http(port, args.streams, 2)
        for _ in range(args.rounds):
            time.sleep(0.2)  # lets the other engine's threads fall asleep
            local.append(in_process(model, args.streams, args.tokens))
            time.sleep(0.2)
            remote.append(over_http(port, args.streams, args.tokens))
    ratios = [a / b for a, b in zip(remote, local, strict=True)]
    spread = f"{median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {name} | {median(remote):.1f} | {median(local):.1f} | {spread} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["1b-q4_k_m", "smol-q8_0"])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"{args.streams} streams of {args.tokens}, {args.threads} threads, tokens per second\n")
    print("| Model | HTTP | In process | Ratio | Range |\n" + "|---" * 5 + "|")
    for name in args.models:
        compare(name, args)


if __name__ == "__main__":
    main()
