"""Choosing a device: what is refused, what `auto` does, and what the commands say."""

import subprocess
import sys

import pytest
import torch

import treadle
from tests.support.commands import treadle_command
from tests.support.devices import load
from treadle.backends.torch import devices, memory, program
from treadle.cli.flags import LoadFlags
from treadle.engine.loading import placement, reservations
from treadle.engine.loading.torch_placement import TorchPlacement
from treadle.engine.loading.traced import TracedModel
from treadle.options.loading import LoadOptions
from treadle.system import gpus

MIB = 2**20
TORCH = {"backend": "torch"}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture
def two_cards(monkeypatch):
    """As much of a driver as choosing needs. Gives a way to set the free MiB."""
    answers = {"is_available": True, "device_count": 2, "current_device": 0, "empty_cache": None}
    answers |= {"get_device_name": "Test Card", "get_device_capability": (9, 0)}
    for name in [*answers, "mem_get_info"]:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    return lambda mib: answers.update(mem_get_info=(int(mib * MIB), 80_000 * MIB))


def choose(folder, **options):
    setup = LoadOptions.read(options)
    traced = TracedModel.open(treadle.checkpoints.locate(folder), setup)
    return placement.fit(placement.candidates(setup, has_batch_size=False), traced, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "device='cuda' is not available: torch .*CUDA"),
        ({"device": "cuda:1", "gpu_layers": 0}, "device='cuda:1' is not available"),
        ({"device": torch.device("cuda", 0)}, "device='cuda:0' is not available"),
        ({"device": "mps"}, "no Metal GPU"),
        *(
            ({"device": bad}, "device must be 'cpu', ")
            for bad in ("gpu", "cuda:", "cuda:-1", "", 0)
        ),
        ({"backend": "jax"}, "backend must be 'native' or 'torch'"),
        ({"backend": "native", "device": "cuda"}, "runs on the CPU"),
        ({"kernels": "fast"}, "kernels must be 'fused' or 'plain'"),
        ({"dtype": "bf16"}, "dtype is an option of the torch back end"),
        ({"gpu_layers": 1}, "gpu_layers is an option of the torch back end"),
        ({"tensor_parallel": 2}, "tensor_parallel is an option of the torch back end"),
        (TORCH | {"tensor_parallel": 2, "gpu_layers": 1}, "give only one"),
        (TORCH | {"dtype": "int8"}, "dtype must be 'bf16' or 'f16' or 'f32'"),
        (TORCH | {"gpu_layers": -1}, "gpu_layers must be an integer of at least 0"),
        (TORCH | {"compile_level": 4}, "from 0 to 3"),
        (TORCH | {"decode_padding": 0}, "decode_padding must be"),
        (TORCH | {"overlap": "yes"}, "True or False"),
        (TORCH | {"decode_graphs": True}, "decode_graphs needs a CUDA device"),
        (TORCH | {"mmap": True}, "mmap leaves the weights in their file"),
    ],
    ids=str,
)
def test_bad_choices_are_refused_before_the_model_is_looked_for(no_gpu, tmp_path, options, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.load(tmp_path / "absent", **options)


def test_what_a_card_cannot_do_is_refused(two_cards, tiny):
    for options, message in [
        ({"device": "cuda:2"}, "finds only cuda:0, cuda:1"),
        ({"prefill_graphs": True, "kernels": "plain"}, "prefill_graphs needs kernels='fused'"),
        ({"decode_graphs": True, "persistent_buffers": False}, "needs persistent_buffers"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            treadle.load(tiny.folder, **{"device": "cuda"} | options)


@pytest.mark.parametrize(
    ("absent", "options", "message"),
    [
        ("torch", {"device": "cuda"}, "device='cuda' needs torch"),
        ("torch", TORCH, "backend='torch' needs torch"),
        ("triton", TORCH | {"kernels": "fused"}, "needs Triton"),
    ],
)
def test_a_missing_extra_says_what_to_install(tiny, monkeypatch, absent, options, message):
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(treadle.InputError, match=rf"{message}.*pip install 'treadle\[gpu\]'"):
        treadle.load(tiny.folder, **options)


def test_auto_takes_the_cpu_when_there_is_no_gpu_and_says_so(no_gpu, tiny, caplog):
    stats = treadle.load(tiny.folder, device="auto", dtype="bf16", decode_graphs=True).stats()
    assert (stats.device, stats.backend, stats.device_memory_mib) == ("cpu", "native", None)
    assert "device='auto': using the CPU" in caplog.text


def test_auto_takes_a_gpu_only_if_the_model_fits(two_cards, tiny, caplog):
    two_cards(8000)
    place = choose(tiny.folder, device="auto").placement
    assert (place.settings.device, place.settings.dtype) == ("cuda:0", "bf16")
    assert (place.settings.decode_graphs, place.options.overlap, place.options.warmup) == (
        True,
    ) * 3
    assert "using cuda:0 (Test Card)" in caplog.text
    two_cards(100)
    assert not isinstance(choose(tiny.folder, device="auto").placement, TorchPlacement)
    assert "using the CPU: the model needs" in caplog.text
    with pytest.raises(treadle.ResourceError, match=r"available on cuda:1; lower .*gpu_layers"):
        choose(tiny.folder, device="cuda:1")


def test_auto_shuns_a_gpu_that_is_full_or_leaves_no_useful_context(
    two_cards, tiny, caplog, monkeypatch
):
    two_cards(8000)
    spare = choose(tiny.folder, device="cuda", kv_cache_share=1).budget.pages * 4096 / MIB
    two_cards(8000 - spare + 0.05)
    assert not isinstance(choose(tiny.folder, device="auto").placement, TorchPlacement)
    assert "room for a context of only" in caplog.text

    def full(device):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "mem_get_info", full)
    assert not isinstance(choose(tiny.folder, device="auto").placement, TorchPlacement)
    assert "cuda:0 ran out of memory" in caplog.text


def test_without_a_c_compiler_the_default_is_plain_kernels(two_cards, tiny, caplog, monkeypatch):
    triton = pytest.importorskip("triton")
    from treadle.backends.torch.kernels import fused

    def start(self):
        raise RuntimeError("Failed to find C compiler.")

    two_cards(8000)
    assert choose(tiny.folder, device="cuda").placement.settings.kernels == "fused"
    monkeypatch.setattr(fused, "INTERPRETED", False)
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(start))
    settings = choose(tiny.folder, device="cuda").placement.settings
    assert (settings.kernels, settings.prefill_graphs) == ("plain", False)
    assert "using kernels='plain', which are slower" in caplog.text
    with pytest.raises(treadle.InputError, match=r"cannot run.*Failed to find C compiler"):
        choose(tiny.folder, device="cuda", kernels="fused")


def test_the_pool_is_a_share_of_the_card_and_swap_is_the_hosts(two_cards, tiny, monkeypatch):
    monkeypatch.setattr(treadle.system.machine, "available_memory", lambda: 10_000 * MIB)
    monkeypatch.setattr(reservations, "_reservations", set())  # without other tests' models

    def mib(free, **options):
        two_cards(free)
        budget = choose(
            tiny.folder, device="cuda", max_active=2**14, swap_mib=3000, **options
        ).budget
        return budget.pages * 4096 / MIB, budget.swap_pages * 4096 / MIB  # a page has 4 KiB

    assert mib(2000)[0] - mib(1000)[0] == pytest.approx(800, abs=1)
    assert mib(2000, kv_cache_share=0.5)[0] - mib(1000, kv_cache_share=0.5)[0] == pytest.approx(500)
    assert mib(1000)[1] == 3000


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [(program, "upload", "the weights: use quantize"), (memory, "reserve", "lower kv_cache_mib")],
)
def test_running_out_of_memory_at_load_names_the_option(tiny, monkeypatch, module, name, message):
    monkeypatch.setattr(module, name, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(treadle.ResourceError, match=f"cpu ran out of memory.*{message}"):
        load(tiny.folder)


def test_the_gauges_come_from_the_driver(two_cards, monkeypatch):
    two_cards(30_000)
    monkeypatch.setattr(torch.cuda, "utilization", lambda device: 37)
    stats = {"device_memory_mib": 50_000, "device_memory_total_mib": 80_000}
    assert devices.gauges("cuda:0") == stats | {"device_utilization": 0.37}
    monkeypatch.setattr(torch.cuda, "utilization", lambda device: __import__("absent"))
    assert devices.gauges("cuda:0") == stats


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's files")
def test_commands_mention_a_gpu_unless_a_device_was_chosen(tiny, tmp_path, monkeypatch, capsys):
    def said(**flags):
        LoadFlags(**flags).load(str(tiny.folder)).close()
        return capsys.readouterr().err

    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    card = tmp_path / "proc/driver/nvidia/gpus/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "information").write_text("Model: \t\t NVIDIA L4\nIRQ:   \t\t 130\n")
    assert "GPU" not in said().replace(str(tiny.folder), "")  # the host's, outside this container
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    assert "a GPU (NVIDIA L4): --device cuda uses it\n" in said()
    assert "L4" not in said(device="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "L4" not in said()


@pytest.mark.extended
def test_the_command_runs_on_torch_and_refuses_an_absent_card(tiny):
    run = "run", "-m", tiny.folder, "Hello", "--temperature", 0, "--max-new-tokens", 5
    done = treadle_command(*run, "--backend", "torch", "--gpu-layers", 1, "--no-device-sampling")
    assert done.stdout == treadle_command(*run).stdout
    assert "1 layers on cpu, f32, plain kernels" in done.stderr
    assert "is not available" in treadle_command(*run, "--device", "cuda:99", status=1).stderr


def test_the_cpu_never_imports_torch(tiny):
    code = "from treadle.cli.flags import LoadFlags; import sys; "
    code += "LoadFlags().load(sys.argv[1]).generate('a'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tiny.folder], check=True, timeout=300)
