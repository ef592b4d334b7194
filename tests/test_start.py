"""Every import delays the first token, so a plain reply may import only what it needs."""

import re
import subprocess
import sys

import pytest

import treadle

SCRIPT = """
import sys
before = set(sys.modules)
import treadle
treadle.load(sys.argv[1], threads=1).generate("A loom is", max_new_tokens=1)
print(*sys.modules.keys() - before)
"""
UNNEEDED = re.compile(
    r"""(asyncio|multiprocessing|subprocess|socket|ssl|http|email|tempfile|secrets|importlib.metadata
    |numpy.(random|ma|fft|polynomial)
    |treadle.(_quantize|cli|cluster|conversion|images|server|backends.(torch|split|cpu.peaks)
        |architectures.(towers|vision|mixture|latent|recurrent|mamba)
        |checkpoints.(hub\w*|torch_file)
        |engine.(saving|session|manager|multimodal|vision_encoder|structured_output|view)
        |text.(output_parser|tool_parser|chat.sandbox|grammar.(compiler|matcher|worker\w*)))
    )\b""",
    re.VERBOSE,
)


@pytest.fixture(scope="module")
def imported(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("start") / "tiny.gguf"
    treadle.convert(tiny.folder, path, "f16", threads=1)
    return subprocess.check_output([sys.executable, "-c", SCRIPT, path], text=True).split()


def test_a_first_token_needs_two_libraries(imported):
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert {name for name in packages if name[0] != "_"} == {"numpy", "tokenizers", "treadle"}


def test_it_imports_nothing_heavy_or_optional_and_one_family(imported):
    assert not [name for name in imported if UNNEEDED.match(name)]
    assert [name.split(".")[-1] for name in imported if ".families." in name] == ["llama"]
