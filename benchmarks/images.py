"""Times SmolVLM's first token on one photo, in turn with Transformers in float32.

python -m benchmarks.images [ROUNDS]
"""

import io
import sys
import time
from statistics import median

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import treadle
from benchmarks.rounds import hardware, ratios, spread
from treadle.checkpoints import locate
from treadle.system.machine import default_threads

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARTS = [{"type": "image"}, {"type": "text", "text": "Describe it."}]
MESSAGES = [{"role": "user", "content": PARTS}]


def photo(seed):
    """A JPEG of 12 megapixels. Each round has its own, so that no cache helps."""
    small = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    image, file = Image.fromarray(small), io.BytesIO()
    image.resize((4032, 3024), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def with_treadle():
    model = treadle.load(MODEL)
    return lambda data: model.chat(MESSAGES, images=[data], max_new_tokens=1, temperature=0)


def with_transformers():
    torch.set_num_threads(default_threads())
    folder = locate(MODEL).folder
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()

    def run(data):
        text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(data))], return_tensors="pt")
        with torch.inference_mode():
            model.generate(**inputs, max_new_tokens=1, do_sample=False)

    return run


def main(rounds=3):
    print(hardware(default_threads()))
    engines = {"Treadle": with_treadle(), "Transformers": with_transformers()}
    seconds = {name: [] for name in engines}
    for number in range(rounds + 1):  # the first only warms up
        data = photo(number)
        for name in list(engines)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            engines[name](data)
            seconds[name] += [time.perf_counter() - start] * (number > 0)
    for name, own in seconds.items():
        print(f"{name}: {median(own):.1f} s")
    print(f"Our time over theirs: {spread(ratios(*seconds.values()))}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
