import pytest

from benchmarks import machine, scaling


def test_thread_counts_reach_the_cores_and_their_hardware_threads():
    assert scaling.thread_counts(24, 48) == [1, 2, 4, 8, 16, 23, 24, 48]
    assert scaling.thread_counts(1, 1) == [1]


@pytest.mark.extended
def test_it_fails_only_for_threads_that_change_a_result(monkeypatch, capsys):
    results_of = scaling.results_of

    def spoilt(model, work):
        return results_of(model, work), model.stats().threads == 3

    monkeypatch.setattr(scaling, "thread_counts", lambda default, logical: [1, 2, 3])
    monkeypatch.setattr(scaling, "results_of", spoilt)
    with pytest.raises(SystemExit, match=r"wrong results: 3 threads differ from one$"):
        machine.main(["--tiny", "--only", "cpu"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "x)" in line]
    assert [row[2] for row in rows] == ["yes", "yes", "NO"]
    # For one stream: the four products of a layer, its attention, and the head.
    assert [row[5].split()[0] for row in rows] == ["0", "6", "6"]


def test_a_missing_library_is_named_and_the_gpu_skipped(monkeypatch, capsys):
    monkeypatch.setattr(machine, "find_spec", lambda name: name != "torch")
    machine.main(["--only", "gpu"])
    assert capsys.readouterr().out.strip() == "The GPU is skipped: install torch."
