"""llama.cpp's own converter, from the checkout that LLAMA_CPP_SOURCE names.

It knows published tokenizers only, so it runs in a process of its own, told that ours is GPT-2's.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


def peer_convert(folders):
    """An F32 GGUF beside each folder. Skips the test if there is no converter."""
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("needs LLAMA_CPP_SOURCE, the path of llama.cpp's source")
    subprocess.run([sys.executable, "-B", "-P", __file__, *map(str, folders)], check=True)
    return [Path(f"{folder}-peer.gguf") for folder in folders]


def _main(folders):
    source = Path(os.environ["LLAMA_CPP_SOURCE"])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion import base

    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    base.TextModel._set_vocab_glm = base.TextModel._set_vocab_gpt2  # ours lacks its tokens
    base.AutoConfig = None  # it then reads config.json as it is written, and not in newer words
    for folder in folders:
        sys.argv = ["", folder, "--outtype", "f32", "--outfile", f"{folder}-peer.gguf"]
        if "Qwen3Next" in Path(folder, "config.json").read_text():
            sys.argv.append("--no-mtp")  # Transformers saves no prediction layer
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    _main(sys.argv[1:])
