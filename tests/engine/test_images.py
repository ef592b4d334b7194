import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import treadle
from tests.support.commands import treadle_command, user
from tests.support.pictures import data_url, encoded, noise, reference_patches, relative_error
from tests.support.qwen3_5 import IMAGE_PAD, VIDEO_PAD, VISION_END, VISION_START, tiny_qwen3_5
from treadle.backends.cpu import CpuBackend, CpuFunction, function
from treadle.engine.loading import digests
from treadle.errors import InputError, ModelError

WIDE, TALL = IMAGES = [noise(100, 230), noise(200, 70, seed=1)]
MARKS = [VISION_START, IMAGE_PAD, VISION_END]
PROMPT = [20, 31, 42, *MARKS, 53, 64, *MARKS, 75, 86, 97]
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    reference = tiny_qwen3_5(folder, vision=True)
    gguf = treadle.convert(folder, tmp_path_factory.mktemp("gguf") / "qwen.gguf", "f32")
    return SimpleNamespace(folder=folder, gguf=gguf, reference=reference)


@pytest.fixture(scope="module")
def model(qwen):
    with treadle.load(qwen.folder, kv_type="f32", prefix_cache=False) as model:
        yield model


def reference_logits(reference, folder, token_ids, images):
    inputs = reference_patches(folder, images)
    counts = iter((inputs["image_grid_thw"].prod(-1) // 4).tolist())
    ids = [t for t in token_ids for _ in range(next(counts) if t == IMAGE_PAD else 1)]
    ids = torch.tensor([ids])
    output = reference(ids, mm_token_type_ids=(ids == IMAGE_PAD).int(), **inputs)
    return output.logits[0].numpy()


def outcome(result):
    return result.token_ids, [each.logprob for each in result.logprobs]


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_two_images_give_the_logits_of_transformers_however_chunked(qwen, source):
    results = []
    for chunk in (None, 7, 1):
        with treadle.load(getattr(qwen, source), kv_type="f32", max_batch_tokens=chunk) as model:
            results.append(model.logits(PROMPT, images=IMAGES))
    expected = reference_logits(qwen.reference, qwen.folder, PROMPT, IMAGES)
    assert relative_error(results[0], expected) < 1e-4
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_a_mixture_of_experts_sees_images_too(tmp_path):
    reference = tiny_qwen3_5(tmp_path, vision=True, moe=True)
    with treadle.load(tmp_path, kv_type="f32") as model:
        actual = model.logits(PROMPT, images=IMAGES)
    assert relative_error(actual, reference_logits(reference, tmp_path, PROMPT, IMAGES)) < 1e-4


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[3:-4]], ids=["in text", "at both ends"])
def test_the_text_after_images_is_that_of_transformers(qwen, model, prompt):
    result = model.generate(prompt, images=IMAGES, **GREEDY)
    ids = prompt + result.token_ids[:-1]
    logits = reference_logits(qwen.reference, qwen.folder, ids, IMAGES)
    assert result.prompt_tokens == len(logits) - 7
    assert result.token_ids == logits[-8:].argmax(-1).tolist()
    expected = torch.tensor(logits[-8:]).log_softmax(-1).max(-1).values.numpy()
    assert np.abs(outcome(result)[1] - expected).max() < 1e-4 * np.abs(logits).max()


def test_every_way_of_passing_an_image_gives_one_reply(model, tmp_path):
    path = tmp_path / "wide.png"
    path.write_bytes(encoded(WIDE))
    question = {"type": "text", "text": "What?"}
    marked = [user([{"type": "image"}, question])]
    expected = outcome(model.generate(model.render_chat(marked), images=[WIDE], **GREEDY))
    for image in (WIDE, path, str(path), path.read_bytes(), Image.fromarray(WIDE)):
        assert outcome(model.chat([user("What?")], images=[image], **GREEDY)) == expected
        inside = [user([{"type": "image", "image": image}, question])]
        assert outcome(model.chat(inside, **GREEDY)) == expected
    linked = [user([{"type": "image_url", "image_url": {"url": data_url(WIDE)}}, question])]
    assert outcome(model.chat(linked, **GREEDY)) == expected
    assert outcome(model.chat(marked, images=[WIDE], **GREEDY)) == expected
    assert outcome(model.chat(marked, images=[255 - WIDE], **GREEDY)) != expected


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_batched_equals_alone(qwen, model, prefix_cache):
    def asking(*images):
        parts = [{"type": "image", "image": image} for image in images]
        return [user([*parts, {"type": "text", "text": "What?"}])]

    # The first three have the same tokens, and only two of them the same picture.
    chats = [asking(WIDE), asking(255 - WIDE), asking(WIDE), asking(), asking(WIDE, TALL)]
    alone = [outcome(model.chat(chat, **GREEDY)) for chat in chats]
    options = {"max_batch_tokens": 13, "threads": 3, "prefix_cache": prefix_cache}
    with treadle.load(qwen.folder, kv_type="f32", **options) as other:
        for _ in range(2):
            assert list(map(outcome, other.generate_batch(chats, **GREEDY))) == alone


def test_a_stream_advances_while_an_image_is_encoded(model, monkeypatch):
    events = []
    slices, forward = CpuFunction.slices, CpuBackend.forward

    def noted_slices(*arguments):
        for result in slices(*arguments):
            events.append("slice")
            yield result

    def noted_forward(*arguments):
        events.append("step")
        return forward(*arguments)

    monkeypatch.setattr(function, "SLICE_SECONDS", 0)  # one op in each
    monkeypatch.setattr(CpuFunction, "slices", noted_slices)
    monkeypatch.setattr(CpuBackend, "forward", noted_forward)
    unseen = noise(64, 96, seed=2)  # the engine remembers the features of the others
    seeing = [user([{"type": "image", "image": unseen}])]
    model.generate_batch([[user("Hello")], seeing], **GREEDY | {"max_new_tokens": 100})
    during = [i for i, event in enumerate(events) if event == "slice"]
    assert len(during) >= 15
    assert events[during[0] : during[-1]].count("step") >= len(during) // 2


def test_a_photo_is_scaled_to_the_token_limit(qwen, model):
    photo = encoded(Image.new("RGB", (2000, 1500), "teal"), "JPEG")
    assert len(model.logits([IMAGE_PAD], images=[photo])) == 27 * 36
    with treadle.load(qwen.folder, max_image_tokens=12) as small:
        assert len(small.logits([IMAGE_PAD], images=[photo])) == 3 * 4
    message = "972 tokens .* context is 256: max_image_tokens"
    with treadle.load(qwen.folder, context=256) as short, pytest.raises(InputError, match=message):
        short.logits([IMAGE_PAD], images=[photo])


@pytest.mark.parametrize(
    ("prompt", "images", "message"),
    [
        (PROMPT, [WIDE], "placeholder for each image, but has 2 for 1"),
        (PROMPT, None, "has 2 for 0"),
        ("Hello", [WIDE], "has 0 for 1"),
        ([20, VIDEO_PAD], None, "video token at index 1"),
        (PROMPT, [WIDE, encoded(TALL)[:500]], "image 2 cannot be read"),
    ],
    ids=["too few", "none", "too many", "video", "broken"],
)
def test_a_bad_request_is_refused(model, prompt, images, message):
    with pytest.raises(InputError, match=message):
        model.generate(prompt, images=images)


def test_a_tower_can_be_supplied(qwen, tmp_path):
    alone = tmp_path / "alone.gguf"
    alone.symlink_to(qwen.gguf)
    with treadle.load(alone) as blind, pytest.raises(ModelError, match=r"no vision tower.*mmproj="):
        blind.logits(PROMPT, images=IMAGES)
    expected = reference_logits(qwen.reference, qwen.folder, PROMPT, IMAGES)
    with treadle.load(
        alone, mmproj=qwen.gguf.with_name("mmproj-qwen.gguf"), kv_type="f32"
    ) as model:
        assert relative_error(model.logits(PROMPT, images=IMAGES), expected) < 1e-4


def test_quantising_at_load_keeps_the_tower(qwen, model):
    with treadle.load(qwen.folder, quantize="f32", kv_type="f32") as converted:
        actual = converted.logits(PROMPT, images=IMAGES)
    assert relative_error(actual, model.logits(PROMPT, images=IMAGES)) < 1e-4


def test_a_wrong_mmproj_is_refused_at_load(qwen, tiny, tmp_path):
    mmproj = qwen.gguf.with_name("mmproj-qwen.gguf")
    tiny_qwen3_5(tmp_path, hidden_size=64)
    for source, given, message in [
        (tiny.folder, mmproj, "llama model takes no images"),
        (tmp_path, mmproj, "gives 96 features for a token, and this model takes 64"),
        (qwen.gguf, qwen.gguf, "is not an mmproj file"),
        (qwen.gguf, tmp_path / "absent.gguf", "no such file"),
        (qwen.gguf, 3, "mmproj must be the path"),
    ]:
        with pytest.raises(treadle.TreadleError, match=message):
            treadle.load(source, mmproj=given)


def test_a_family_without_images_refuses_them(tiny):
    with treadle.load(tiny.folder) as model:
        with pytest.raises(InputError, match="image"):
            model.generate("Hello", images=[WIDE])
        with pytest.raises(InputError, match="image"):
            model.chat([user([{"type": "image", "image": WIDE}])])


def test_text_alone_touches_neither_pillow_nor_the_tower(qwen, tmp_path):
    (tmp_path / "qwen.gguf").symlink_to(qwen.gguf)
    (tmp_path / "mmproj-qwen.gguf").write_bytes(b"would be refused, if it were read")
    code = (
        "import sys, treadle; treadle.load(sys.argv[1]).generate('Hello', max_new_tokens=2); "
        "assert 'PIL' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "qwen.gguf"], check=True, timeout=120)


def test_only_the_first_cold_load_hashes_the_tower(qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    monkeypatch.setattr(digests, "CLOCK_TICK_NS", -1)
    folder = shutil.copytree(qwen.folder, tmp_path / "model")

    def loaded(**options):
        model = treadle.load(folder, **options)
        for thread in threading.enumerate():
            if thread.name == "treadle-digest":
                thread.join()
        return model

    loaded(warmup=True).close()
    assert not list(tmp_path.glob("cache/digests/*"))
    loaded().close()
    [entry] = tmp_path.glob("cache/digests/*")
    with loaded() as model:
        entry.write_text(entry.read_text()[:-64] + "0" * 64)
        with loaded() as misled:  # which shows that a later load takes the entry's word
            (folder / "model.safetensors").touch()
            assert len(model.logits([IMAGE_PAD], images=[WIDE])) > 1
            with pytest.raises(ModelError, match="has been written to"):
                misled.logits([IMAGE_PAD], images=[WIDE])


def test_the_command_takes_images(qwen, model, tmp_path):
    flags = ["run", "-m", qwen.folder, "--kv-type=f32", "--temperature=0", "--max-new-tokens=8"]
    for index, image in enumerate(IMAGES):
        (tmp_path / f"{index}.png").write_bytes(encoded(image))
        flags += ["--image", tmp_path / f"{index}.png"]
    out = model.chat([user("What?")], images=IMAGES, temperature=0, max_new_tokens=8)
    assert out.reasoning  # the template opens a thinking part, which these weights never close
    assert treadle_command(*flags, "What?").stderr.endswith(f"\n{out.reasoning}\n\n")
    (tmp_path / "1.png").write_text("not a picture")
    assert "not a JPEG, PNG, WebP or GIF" in treadle_command(*flags, "What?", status=1).stderr
