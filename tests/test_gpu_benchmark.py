import pytest

from benchmarks import gpu, machine

pytestmark = pytest.mark.extended


def test_the_gpu_benchmark_runs_every_row_on_the_cpu(capsys):
    machine.main(["--tiny", "--only", "gpu"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.endswith("x |")]
    assert len(rows) == len(gpu.SWITCHES) + 2


def test_it_fails_on_other_weights(monkeypatch):
    monkeypatch.setattr(gpu, "SWITCHES", [])
    monkeypatch.setattr(gpu, "restore_weights", lambda model, path: None)
    with pytest.raises(SystemExit, match=r"results: q4_k_m is too far from Transformers$"):
        machine.main(["--tiny", "--only", "gpu"])
