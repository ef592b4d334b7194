import resource
from types import SimpleNamespace

import numpy as np
import pytest

import treadle
from tests.support.commands import json_lines, treadle_command
from tests.support.tiny import tiny_llama
from treadle.backends.cpu import peaks
from treadle.backends.cpu.memory import reserve
from treadle.backends.cpu.processor import open_processor
from treadle.cli import bench
from treadle.cli.bench import Workload
from treadle.cli.flags import LoadFlags


@pytest.fixture(scope="module")
def long_tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return folder, tiny_llama(folder, max_position_embeddings=700)


def test_bench_gives_every_measure_and_the_ceiling(long_tiny):
    folder, reference = long_tiny
    done = treadle_command("bench", "-m", folder, "--json", "--rounds", 1, "--depth", 600)
    *speeds, ceiling = json_lines(done.stdout)
    assert [each["work"] for each in speeds] == [
        "Prefill, 512 tokens",
        "Decode, 1 stream",
        "Decode, 4 streams",
        "Decode, 16 streams",
        "Prefill, 600 tokens",
        "Decode at depth 600",
    ]
    assert all(each["tokens_per_second"] > 0 for each in speeds)
    matrices = [p for name, p in reference.named_parameters() if "proj" in name or "head" in name]
    assert ceiling["bytes_per_token"] == 4 * sum(p.numel() for p in matrices)
    assert ceiling["tokens_per_second"] == ceiling["bytes_per_second"] / ceiling["bytes_per_token"]
    layers = sum(p.numel() for name, p in reference.named_parameters() if "proj" in name)
    assert layers / 2 < ceiling["products_per_prompt_token"] < layers  # less the last layer's tail
    prefill = speeds[0]["tokens_per_second"] * ceiling["products_per_prompt_token"]
    assert ceiling["int8_products_per_second"] > prefill


def test_no_ceiling_lies_below_what_decoding_or_an_earlier_probe_reached(long_tiny, monkeypatch):
    probes = iter([(4e9, "one"), (3e9, "another")])
    monkeypatch.setattr(bench, "memory_bandwidth", lambda threads, size: next(probes))
    monkeypatch.setattr(bench, "int8_peak", lambda threads: 1e9)
    with treadle.load(long_tiny[0], threads=1) as model:
        ceilings = bench.Ceilings(model)
    ceilings.probe()
    ceilings.note_decoding(2e9 / ceilings.bytes_per_token)
    assert ceilings.bandwidth == (4e9, "one")
    ceilings.note_decoding(5e9 / ceilings.bytes_per_token)
    assert ceilings.bandwidth == (pytest.approx(5e9), "decoding")


def test_the_probes_count_only_the_work_that_they_do():
    cpu, data = open_processor(1), np.zeros(7 * 2**16 + 5, np.uint8)
    assert [cpu.read(data, streams, True) / 2**16 for streams in (1, 2, 4, 8)] == [7, 6, 4, 0]
    assert cpu.multiply(3) == 3 * cpu.multiply(1) > 0


@pytest.mark.parametrize("streams", [1, 2, 8])
def test_the_probe_of_memory_touches_every_page_that_it_counts(streams):
    """Reading a fresh page faults once. So a probe that skipped or repeated any would show."""
    cpu, data = open_processor(3), reserve((2**24,), np.uint8, dense=False)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    counted = cpu.read(data, streams, True)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    assert faults * resource.getpagesize() >= counted > 0.9 * data.size


def test_the_bandwidth_is_that_of_the_best_round_of_the_best_way(monkeypatch):
    seconds = [1.0] * 24  # three rounds of eight ways
    seconds[3 * 5 + 1] = 0.25
    clock = iter(np.cumsum([[0, each] for each in seconds]).tolist())
    monkeypatch.setattr(peaks, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert peaks.memory_bandwidth(1, 2**20) == (4 * 2**20, "4 streams with prefetching")


def test_decoding_that_beats_the_probes_is_named(long_tiny, monkeypatch, capsys):
    monkeypatch.setattr(bench, "memory_bandwidth", lambda threads, size: (1.0, "a slow probe"))
    monkeypatch.setattr(bench, "time_workload", lambda model, work: (1.0, 0.5))
    bench.bench(LoadFlags(threads=1), str(long_tiny[0]), rounds=1, depth=0, as_json=True)
    _, one_stream, *_, ceiling = json_lines(capsys.readouterr().out)
    assert ceiling["read_by"] == "decoding"
    assert ceiling["tokens_per_second"] == pytest.approx(one_stream["tokens_per_second"])


def test_a_profile_names_the_ops_and_skips_what_the_context_cannot_hold(long_tiny):
    done = treadle_command("bench", "-m", long_tiny[0], "--profile")
    for part in ("Decode, 16 streams", "Linear 64 to 288, F32", "Attention", "Sampling", "Python"):
        assert part in done.stdout
    assert "waits a step" in done.stdout
    assert "too short for a prompt of 4,096" in done.stderr
    assert "depth" not in done.stdout


def test_a_shallow_depth_is_refused():
    assert "--depth" in treadle_command("bench", "--depth", 5, status=1).stderr


def test_speeds_count_every_stream_and_leave_the_first_token_to_the_prefill():
    assert Workload(4, 16, 10).speeds(1, 2) == {"Decode, 4 streams": 20}
    speeds = {"Prefill, 1,000 tokens": 250, "Decode at depth 1,000": 5}
    assert Workload(1, 1000, 10).speeds(4, 2) == speeds
