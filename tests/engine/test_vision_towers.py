"""A family with a tower of another kind than Qwen's takes images, with no change to the engine."""

import json
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file

import treadle
from tests.support.commands import user
from tests.support.pictures import features, noise, relative_error
from tests.support.tiny import tiny_llama
from treadle.architectures import families
from treadle.architectures.hparams import setting
from treadle.architectures.tensor_rows import TensorRow, TensorTable
from treadle.architectures.vision import ImagePatches, VisionTower
from treadle.graph import Projection

TILE, PATCH, HIDDEN = 8, 2, 64
MARK, SLOT, BREAK = 281, 282, 283  # the tokenizer calls them <filler281> and so on
PROMPT = [20, MARK, 31, 42, MARK, 53]
IMAGES = [noise(10, 30), noise(40, 20, seed=1)]  # two tiles, and one


@dataclass(frozen=True, kw_only=True)
class TiledTower(VisionTower):
    """Tiles of a fixed size, each followed by a separator. A token is 2 x 2 patches' worth."""

    projector = "tiled"
    placeholder = f"<filler{MARK}>"
    image_token = f"<filler{SLOT}>"
    max_tiles = 2
    feeds = ("embeddings",)
    prefix = r"eye\."
    tensors = TensorTable([TensorRow("cut", "conv", "v.cut"), TensorRow("out", "head", "mm.out")])

    patch_size: int = setting(hf="patch", gguf="vision.patch_size")
    merge_size: int = setting(default=2)
    output_size: int = setting(hf="width", gguf="vision.projection_dim")

    def max_tokens(self, limit):
        return 8

    def resize(self, picture, limit):
        tiles = 2 if picture.width > picture.height else 1
        return np.asarray(picture.resize((TILE * tiles, TILE), Image.Resampling.NEAREST))

    def patches(self, pixels):
        values = self.normalised_levels()[range(3), pixels]
        side, tiles = TILE // PATCH, pixels.shape[1] // TILE
        cut = values.reshape(side, PATCH, tiles, side, PATCH, 3).transpose(2, 0, 3, 1, 4, 5)
        return ImagePatches(cut.reshape(-1, self.patch_width), (tiles, side, side))

    def tokens(self, height, width):
        return [f"<filler{BREAK}>", 4] * (width // TILE)

    def features(self, g, w):
        x = g.linear(g.input(self.patch_width), Projection(w.take("cut", 16, self.patch_width)))
        x = g.merge_rows(g.activation(x, "silu"), self.merge_size**2)
        width = self.output_size * len(self.feeds)
        return g.linear(x, Projection(w.take("out", width, x.width)))


class DeepTower(TiledTower):
    """Also gives features for the language model to add later, as DeepStack does."""

    feeds = ("embeddings", "late")


def expected_features(weights, image):
    """In float64, a tile and a patch at a time."""
    tiles = 2 if image.shape[1] > image.shape[0] else 1
    scaled = Image.fromarray(image).resize((TILE * tiles, TILE), Image.Resampling.NEAREST)
    values = (np.asarray(scaled) / 255 - 0.4) / 0.25
    patches = [
        values[y : y + PATCH, x : x + PATCH].ravel()
        for left in range(0, TILE * tiles, TILE)
        for y in range(0, TILE, PATCH)
        for x in range(left, left + TILE, PATCH)
    ]
    hidden = np.array(patches) @ weights["eye.conv.weight"].T
    return (hidden / (1 + np.exp(-hidden))).reshape(-1, 64) @ weights["eye.head.weight"].T


def expected_logits(toy, prompt, images):
    """Transformers' Llama, given the features as embeddings. Any others join the residual last."""
    ids, rows = [], [expected_features(toy.weights, image) for image in images]
    counts = iter(map(len, rows))
    for token in prompt:
        ids += [BREAK, *[SLOT] * 4] * (next(counts) // 4) if token == MARK else [token]
    ids, rows = torch.tensor(ids), torch.tensor(np.vstack(rows)).float()
    embeddings = toy.reference.model.embed_tokens(ids)
    embeddings[ids == SLOT] = rows[:, :HIDDEN]
    hidden = toy.reference.model(inputs_embeds=embeddings[None]).last_hidden_state[0]
    logits = toy.reference.lm_head(hidden)
    if rows.shape[1] > HIDDEN:
        logits[ids == SLOT] += rows[:, HIDDEN:] @ toy.reference.lm_head.weight.T
    return logits.numpy()


def with_late_features(forward):
    def logits(g, w, c):
        head = Projection(w.take("head", c.vocab_size, c.hidden_size))
        return forward(g, w, c) + g.linear(g.input(c.hidden_size, "late"), head)

    return logits


@pytest.fixture(scope="module", params=[TiledTower, DeepTower])
def toy(request, tmp_path_factory):
    tower, folder = request.param, tmp_path_factory.mktemp("toy")
    reference, random = tiny_llama(folder), np.random.default_rng(0)
    weights = load_file(folder / "model.safetensors") | {
        "eye.conv.weight": random.standard_normal((16, 12), np.float32) / 3,
        "eye.head.weight": random.standard_normal((HIDDEN * len(tower.feeds), 64), np.float32) / 8,
    }
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "toy", "vision_config": {"patch": PATCH, "width": HIDDEN}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0.4, "image_std": 0.25}')
    vocabulary = json.loads((folder / "tokenizer.json").read_text())
    vocabulary["added_tokens"] += [
        vocabulary["added_tokens"][0] | {"id": token, "content": f"<filler{token}>"}
        for token in (MARK, SLOT, BREAK)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))

    llama = families.built_in("llama")
    forward = with_late_features(llama.forward) if tower is DeepTower else llama.forward
    family = replace(llama, name="toy", gguf="toy", forward=forward, vision=tower)
    package = tmp_path_factory.mktemp("families")
    (package / "toy.py").touch()
    with pytest.MonkeyPatch.context() as patch:  # as if it were one more file among the families
        patch.setattr(families, "__path__", [*families.__path__, str(package)])
        patch.setitem(sys.modules, f"{families.__name__}.toy", SimpleNamespace(FAMILY=family))
        yield SimpleNamespace(folder=folder, reference=reference, weights=weights)


def test_it_generates_from_images_as_transformers_does(toy):
    with treadle.load(toy.folder, kv_type="f32", max_batch_tokens=3) as model:
        out = model.generate(PROMPT, images=IMAGES, temperature=0, max_new_tokens=4)
        ids = PROMPT + out.token_ids[:-1]
        logits = model.logits(ids, images=IMAGES)
    expected = expected_logits(toy, ids, IMAGES)
    assert relative_error(logits, expected) < 1e-4
    assert out.prompt_tokens == 4 + 10 + 5
    assert out.token_ids == expected[-4:].argmax(-1).tolist()


def test_its_mmproj_file_is_written_and_read_from_the_same_declaration(toy, tmp_path):
    gguf = treadle.convert(toy.folder, tmp_path / "toy.gguf", "f32")
    with treadle.load(gguf, kv_type="f32") as model:
        logits = model.logits(PROMPT, images=IMAGES)
    assert relative_error(logits, expected_logits(toy, PROMPT, IMAGES)) < 1e-4
    for source in (toy.folder, tmp_path / "mmproj-toy.gguf"):
        actual = features(treadle.load_vision_encoder(source), IMAGES[0])
        assert relative_error(actual, expected_features(toy.weights, IMAGES[0])) < 1e-5


def test_a_saved_session_finds_its_image_among_the_separators(toy, tmp_path):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ '<filler281>' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    with treadle.load(toy.folder, chat_template=template) as model:
        session = model.session()
        session.chat([user("What?")], images=IMAGES[:1], temperature=0, max_new_tokens=2)
        session.save(tmp_path / "session")
        opened = model.load_session(tmp_path / "session")
        assert opened.token_ids == session.token_ids
        assert session.token_ids.count(BREAK) >= 2
        np.testing.assert_array_equal(opened.feed([20]), session.feed([20]))


def test_its_weights_cannot_be_updated(toy):
    message = r"tower cannot be updated: leave out eye\.conv\.weight"
    with treadle.load(toy.folder) as model, pytest.raises(treadle.InputError, match=message):
        model.update_weights({"eye.conv.weight": toy.weights["eye.conv.weight"]})
