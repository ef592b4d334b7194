"""llama.cpp's own converter, from the checkout that LLAMA_CPP_SOURCE names.

It knows published tokenizers only, so it runs in a process of its own, told that ours is GPT-2's.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


def peer_convert(folders, *, with_predictor=False):
    """An F32 GGUF beside each folder. Skips the test if there is no converter.

    `with_predictor` keeps a prediction layer, and also writes it apart from the model: both files
    then go into a folder named `apart`, beside the first.
    """
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("needs LLAMA_CPP_SOURCE, the path of llama.cpp's source")
    arguments = [__file__, str(with_predictor), *map(str, folders)]
    subprocess.run([sys.executable, "-B", "-P", *arguments], check=True)
    return [Path(f"{folder}-peer.gguf") for folder in folders]


def _main(with_predictor, folders):
    source = Path(os.environ["LLAMA_CPP_SOURCE"])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion import base
    from transformers import AutoTokenizer  # noqa: F401 (imported once for all the forks)

    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    base.TextModel._set_vocab_glm = base.TextModel._set_vocab_gpt2  # ours lacks its tokens
    base.AutoConfig = None  # it then reads config.json as it is written, and not in newer words

    def convert(folder, output, *flags):
        if os.fork() == 0:  # the flags are kept in its classes, and would outlast the call
            sys.argv = ["", folder, "--outtype", "f32", "--outfile", str(output), *flags]
            runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
            os._exit(0)
        assert os.wait()[1] == 0

    for folder in folders:
        # Transformers saves no prediction layer.
        lacks_it = not with_predictor and "Qwen3Next" in Path(folder, "config.json").read_text()
        dense = ["--sentence-transformers-dense-modules"] * Path(folder, "2_Dense").exists()
        convert(folder, f"{folder}-peer.gguf", *["--no-mtp"] * lacks_it, *dense)
        if with_predictor:
            (apart := Path(folder).with_name("apart")).mkdir()
            convert(folder, apart / "m-F32.gguf", "--no-mtp")
            convert(folder, apart / "mtp-m-F32.gguf", "--mtp")


if __name__ == "__main__":
    _main(sys.argv[1] == "True", sys.argv[2:])
