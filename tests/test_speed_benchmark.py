"""The benchmark that writes the table and the chart of docs/performance.md."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import treadle
from benchmarks.contenders import BatchedBench, LlamaCpp
from tests.support.qwen3_5 import tiny_qwen3_5
from treadle.cli.bench import Workload

# It prints llama-batched-bench's table, and decodes faster without flash attention.
PEER = """
import sys
flags = dict(zip(sys.argv[2::2], sys.argv[3::2]))
assert sys.argv[1] == "-rtr" and flags["-t"] == flags["-tb"] == "1", "wrong flags"
steps, streams, decode = flags["-ntg"], flags["-npl"], {"on": 10, "off": 20}[flags["-fa"]]
print("| PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s | T s | S t/s |")
for done, prompt in enumerate(flags["-npp"].split(","), 1):
    print(f"| {prompt} | {steps} | {streams} | 1 | 2 | {128 * done} | 3 | {decode} | 4 | 5 |")
print("llama_print_timings: done")
"""


@pytest.fixture
def peer(tmp_path):
    path = tmp_path / "llama-batched-bench"
    path.write_text(f"#!{sys.executable}{PEER}")
    path.chmod(0o755)
    return path


def test_a_peers_table_is_read_as_seconds(peer):
    bench = BatchedBench([peer, "-rtr"], "model.gguf", 1)
    assert bench.run(Workload(4, 16, 25), "on") == (4 * 16 / 128, 4 * 25 / 10)
    assert bench.run(Workload(1, 512, 0), "on")[0] == 512 / 256  # the second, warm run
    with pytest.raises(SystemExit, match="wrong flags"):
        BatchedBench([peer, "-rtr"], "model.gguf", 2).run(Workload(1, 512, 0), "on")


def test_it_writes_the_table_chart_command_and_hardware(
    llama_cpp, tiny, peer, tmp_path, monkeypatch
):
    from benchmarks import rounds, speed

    model = treadle.convert(tiny.folder, tmp_path / "tiny.gguf", "f16", threads=1)
    monkeypatch.setattr(speed, "model_file", {"tiny": model}.get)
    monkeypatch.setattr(rounds, "memory_bandwidth", lambda threads: (7e9, ""))
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- tiny -->\nstale\n<!-- end -->\nAfter\n")
    flags = ["--work", "1", "--threads", "1", "--rounds", "2", "--write", str(page)]
    monkeypatch.setattr(sys, "argv", ["speed", "tiny", "--peer", f"ik={peer} -rtr", *flags])
    speed.main()

    text = page.read_text()
    assert text.startswith(
        "Before\n<!-- tiny -->\n| Tokens per second | Treadle | llama.cpp | ik |"
    )
    assert text.endswith("```\n<!-- end -->\nAfter\n")
    assert "stale" not in text
    assert "7 GB/s" in " ".join(text.split())
    assert "python -m benchmarks.speed tiny --peer 'ik=llama-batched-bench -rtr'" in text
    name, ours, _, theirs, _, ratio = text.splitlines()[4].strip("| ").split(" | ")
    assert (name, theirs) == ("Decode, 1 stream", "20.0")  # at the peer's better setting
    assert float(ratio.split()[0]) == pytest.approx(float(ours.replace(",", "")) / 20, abs=0.01)
    labels = {node.text for node in ElementTree.parse(tmp_path / "tiny.svg").iter()}
    assert {"Treadle", "llama.cpp", "ik", "Decode, 1 stream", "20"} <= labels


def test_at_depth_each_engine_reads_its_prompt_once(llama_cpp, tiny, tmp_path, monkeypatch, capsys):
    from benchmarks import breadth

    model = treadle.convert(tiny.folder, tmp_path / "tiny.gguf", "f16", threads=1)
    monkeypatch.setattr(breadth, "model_file", lambda name: model)
    monkeypatch.setattr(breadth, "STANDARD_WORKLOADS", [Workload(1, 100, 4)])
    monkeypatch.setattr(breadth, "THREADS", 1)
    fed, decode = [], llama_cpp.llama_decode

    def counting(context, batch):
        fed.append((batch.pos[0], batch.n_tokens))
        return decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", counting)
    breadth.depth(rounds=1)
    assert fed == [(0, 100)] * 2 + [(100, 1), (101, 1), (102, 1), (103, 1)] * 2 * 3
    assert capsys.readouterr().out.startswith("| At depth 100 |")


def test_llama_cpp_is_timed_on_a_recurrent_model_too(llama_cpp, tmp_path):
    tiny_qwen3_5(tmp_path / "model")
    path = treadle.convert(tmp_path / "model", tmp_path / "m.gguf", "f32", allow_differences=True)
    peer = LlamaCpp(path, 1)
    assert min(peer.run(Workload(1, 16, 4), "off")) > 0


def test_peers_inherit_huge_pages_beside_other_tunables():
    script = (
        "import os; from benchmarks.contenders import give_peers_huge_pages\n"
        "give_peers_huge_pages(); os.system('echo $GLIBC_TUNABLES')"
    )
    variables = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.arena_max=2"}
    root = Path(__file__).parents[1]
    seen = subprocess.check_output([sys.executable, "-c", script], cwd=root, env=variables)
    assert seen == b"glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1\n"
