import gc
import io
import os
import re
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],  # like a deadline, it times the machine
)
settings.load_profile("seeded")
# A background job starts with Ctrl-C ignored, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the cores are for pytest's workers
# Triton's kernels run in its interpreter, except under `-m gpu`. It reads this when imported, which
# another conftest.py can cause before any hook runs. Workers inherit the choice.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "0" if re.search(r" -m ?gpu\b", " ".join(sys.argv)) else "1"


def pytest_collection_finish():
    """Spares every full garbage collection a walk through torch, Transformers and the tests."""
    gc.freeze()


def pytest_unconfigure():
    """llama-cpp-python opens /dev/null twice as it is imported, and never closes it."""
    if utilities := sys.modules.get("llama_cpp._utils"):
        for value in vars(utilities).values():
            if isinstance(value, io.TextIOWrapper) and value.name == os.devnull:
                value.close()


@pytest.fixture(scope="session")
def smol():
    """The folder of the real SmolLM2-135M-Instruct, downloaded once."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="session")
def llama_cpp():
    return pytest.importorskip("llama_cpp", reason="needs the llama-cpp extra")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache folder, and the user's settings out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TREADLE_")]:
            patch.delenv(name)
        patch.setenv("TREADLE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        yield


@pytest.fixture(scope="session", autouse=True)
def untimed_drafts():
    """Stops the speculator's clock. It keeps its first guess at costs, so step counts repeat."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.engine.speculation.speculator.perf_counter", lambda: 0.0)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama: its `folder`, and the Transformers model as `reference`."""
    from tests.support.tiny import tiny_llama

    folder = tmp_path_factory.mktemp("tiny")
    return SimpleNamespace(folder=folder, reference=tiny_llama(folder))


@pytest.fixture(scope="session")
def smol_gguf(smol, tmp_path_factory):
    """SmolLM2 as a BF16 GGUF, which holds its weights exactly."""
    import treadle

    return treadle.convert(smol, tmp_path_factory.mktemp("smol") / "smol.gguf", "bf16")
