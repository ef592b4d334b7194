"""Small random models that take images, each with what Transformers makes of a prompt."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import gguf
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.families import TinyModel, edit_tensors
from tests.support.tiny import CONTROL_TOKENS, MERGES, randomise

TEXT = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 1,
}
VISION = {"hidden_size": 48, "intermediate_size": 52, "patch_size": 4}
LAYERS = {"num_hidden_layers": 3, "num_attention_heads": 3}
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


@dataclass(kw_only=True)
class TinyComposite(TinyModel):
    mark: str  # stands for an image in a prompt's text
    process: Callable  # from such text and PIL images to the model's arguments

    def inputs(self, text, images):
        return self.process(text.replace("@", self.mark), list(map(Image.fromarray, images)))

    def expected(self, text, images):
        """The token ids and the logits of text with an @ for each image."""
        inputs = self.inputs(text, images)
        return inputs["input_ids"][0].tolist(), self.reference(**inputs).logits[0].numpy()

    def features(self, image):
        """[tokens, features], with any that later layers add side by side."""
        inputs = {k: v for k, v in self.inputs("@", [image]).items() if k[:5] in ("pixel", "image")}
        output = self.reference.model.get_image_features(**inputs, return_dict=True)
        parts = [output.pooler_output, *getattr(output, "deepstack_features", [])]
        return np.hstack([torch.cat(list(part)).numpy() for part in parts])


def rewritten(source, output, changes, drop=None, rename=lambda name: name):
    """A copy of a GGUF file, with other values for some keys, and tensors dropped or renamed."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(output, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = changes.get(key, field.contents())
            writer.add_key_value(key, value, field.types[0], field.types[-1])
    for tensor in reader.tensors:
        if tensor.name != drop:
            writer.add_tensor(rename(tensor.name), tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def _tokenizer(folder, specials, mark, **named):
    """Byte-level BPE, in which up to four line breaks are one token. `specials` start at id 3."""
    breaks = ["\n" * count for count in (2, 3, 4)]
    tokens = CONTROL_TOKENS + specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += ["".join(merge) for merge in MERGES] + breaks
    tokens += [f"<filler{index}>" for index in range(len(tokens), TEXT["vocab_size"])]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    core.add_special_tokens(CONTROL_TOKENS + specials)
    core.add_tokens(breaks)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=tokens[0],
        eos_token=tokens[2],
        chat_template=TEMPLATE.replace("MARK", mark),
        extra_special_tokens=named,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def _image_processor(folder, module, name, **settings):
    kinds = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    processor = getattr(kinds, f"{name}ImageProcessorPil")(**settings)
    processor.save_pretrained(folder)
    return processor


def _model(folder, model_type, **settings):
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    randomise(model, seed=0)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 3:  # a convolution, which `randomise` scales by its last axis alone
            tensor *= (tensor.shape[-1] / tensor[0].numel()) ** 0.5
        elif name.endswith(("put_min", "put_max")):  # bounds that many values pass
            tensor.fill_(1 + torch.rand((), generator=generator)).mul_(1 - 2 * ("_min" in name))
        elif ".std_" in name:
            tensor.normal_(generator=generator)
    model.eval().requires_grad_(False).save_pretrained(folder)
    return model


def _whole(processor):
    return lambda text, images: processor(
        text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
    )


def _expanded(tokenizer, text, mark, replacements, image_id):
    """For a family whose own processor needs torchvision."""
    first, *others = text.split(mark)
    text = first + "".join(a + b for a, b in zip(replacements, others, strict=True))
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    return {"input_ids": ids, "mm_token_type_ids": (ids == image_id).long()}


def idefics3(folder, model_type="idefics3", **processing):
    """Tiles of 26 pixels, of which the patches cover 24, as in the larger SmolVLMs."""
    specials = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    specials += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = _tokenizer(folder, specials, "<image>")
    sizes = {"size": {"longest_edge": 78}, "max_image_size": {"longest_edge": 26}}
    images = _image_processor(folder, "idefics3", "Idefics3", **sizes | STATISTICS | processing)
    model = _model(
        folder,
        model_type,
        text_config=TEXT | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        vision_config=VISION | LAYERS | {"image_size": 26},
        scale_factor=3,
        image_token_id=3,
    )
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    return TinyComposite(folder, model, mark="<image>", process=_whole(processor))


def qwen3_vl(folder, model_type="qwen3_vl", sections=(6, 3, 3), **text):
    specials = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    tokenizer = _tokenizer(folder, specials, mark)
    size = {"shortest_edge": 256, "longest_edge": 4096}
    images = _image_processor(folder, "qwen2_vl", "Qwen2VL", patch_size=4, size=size, **STATISTICS)
    rope = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": sections}
    tower = {"depth": 4, "num_heads": 3, "num_position_embeddings": 49, "out_hidden_size": 72}
    tower |= {"deepstack_visual_indexes": [1, 2] if "vl" in model_type else []}
    model = _model(
        folder,
        model_type,
        text_config=TEXT | {"rope_parameters": rope | {"mrope_interleaved": True}} | text,
        vision_config=VISION | tower,
        image_token_id=3,
        video_token_id=4,
        vision_start_token_id=5,
        vision_end_token_id=6,
    )

    def process(text, pictures):
        inputs = images(pictures, return_tensors="pt")
        pads = [specials[0] * (grid.prod() // 4) for grid in inputs["image_grid_thw"]]
        return {**inputs, **_expanded(tokenizer, text, specials[0], pads, 3)}

    return TinyComposite(folder, model, mark=mark, process=process)


def qwen3_vl_moe(folder, sections=(6, 3, 3)):
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    return qwen3_vl(folder, "qwen3_vl_moe", sections, **experts)


_WINDOWS = {  # narrower than an image
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}


def gemma3(folder, **text):
    names = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    tokenizer = _tokenizer(folder, list(names.values()), "<start_of_image>", **names)
    sizes = {"size": {"height": 24, "width": 24}, "image_seq_length": 9}
    images = _image_processor(folder, "gemma3", "Gemma3", **sizes, **STATISTICS)
    model = _model(
        folder,
        "gemma3",
        text_config=TEXT | _WINDOWS | {"query_pre_attn_scalar": 24} | text,
        vision_config=VISION | LAYERS | {"image_size": 24},
        mm_tokens_per_image=9,
        image_token_index=3,
        boi_token_index=4,
        eoi_token_index=5,
    )
    published = "vision_tower.", "vision_tower.vision_model."
    edit_tensors(folder, lambda stored: {k.replace(*published): v for k, v in stored.items()})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=9)
    return TinyComposite(folder, model, mark="<start_of_image>", process=_whole(processor))


_GEMMA4_SPECIALS = ["<|image|>", "<|video|>", "<|audio|>", "<|image>", "<image|>"]


def gemma4(folder, *, large=False, **more):
    """The small models clamp and have per-layer embeddings. The large ones look ahead."""
    tokenizer = _tokenizer(folder, _GEMMA4_SPECIALS, "<|image|>")
    images = _image_processor(folder, "gemma4", "Gemma4", patch_size=4, max_soft_tokens=70)
    text = {
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0 if large else 12,
        "vocab_size_per_layer_input": TEXT["vocab_size"],
        "use_bidirectional_attention": "vision" if large else None,
        **more,
    }
    tower = {"num_key_value_heads": 3, "head_dim": 16, "position_embedding_size": 220}
    tower |= {"use_clipped_linears": not large, "standardize": large}
    model = _model(
        folder,
        "gemma4",
        text_config=TEXT | _WINDOWS | text,
        vision_config=VISION | LAYERS | tower,
        image_token_id=3,
        video_token_id=4,
        audio_token_id=5,
    )

    process = partial(_gemma4_inputs, tokenizer, images)
    return TinyComposite(folder, model, mark="<|image|>", process=process)


def _gemma4_inputs(tokenizer, images, text, pictures):
    inputs = dict(images(pictures, return_tensors="pt"))
    counts = inputs.pop("num_soft_tokens_per_image")
    runs = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]
    return inputs | _expanded(tokenizer, text, "<|image|>", runs, 3)


def gemma4_unified(folder):
    """Gemma 4 12B. Its own image processor needs torchvision.

    That one merges 3 x 3 patches, which gives what Gemma 4's cuts with patches three times as wide.
    """
    tokenizer = _tokenizer(folder, _GEMMA4_SPECIALS, "<|image|>")
    saved = _image_processor(folder, "gemma4", "Gemma4", patch_size=4, max_soft_tokens=70)
    images = type(saved)(patch_size=12, pooling_kernel_size=1, max_soft_tokens=70)
    text = {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
    sizes = {"mm_embed_dim": 44, "output_proj_dims": 44, "mm_posemb_size": 75}
    model = _model(
        folder,
        "gemma4_unified",
        text_config=TEXT | _WINDOWS | text,
        vision_config={"patch_size": 4, **sizes},
        audio_config={},
        image_token_id=3,
        video_token_id=4,
        audio_token_id=5,
    )

    def process(text, pictures):
        inputs = _gemma4_inputs(tokenizer, images, text, pictures)
        # These are the masks of `generate`. A bare forward pass also looks ahead in full layers.
        rows, types = torch.zeros(*inputs["input_ids"].shape, 1), inputs["mm_token_type_ids"]
        masks = model.create_masks_for_generate(model.config, rows, None, None, None, types)
        return inputs | {"attention_mask": masks}

    return TinyComposite(folder, model, mark="<|image|>", process=process)


def mistral3(folder, text_type="ministral3"):
    """Ministral 3 scales its queries by position. Mistral Small has a plain Mistral."""
    tokenizer = _tokenizer(folder, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]")
    sizes = {"size": {"longest_edge": 64}, "patch_size": 4}
    images = _image_processor(folder, "pixtral", "Pixtral", **sizes, **STATISTICS)
    rope = {"rope_type": "default", "rope_theta": 900.0}
    if text_type == "ministral3":
        rope |= {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
        rope |= {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
    text = {"model_type": text_type, "rope_parameters": rope, "sliding_window": None}
    tower = {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"}
    model = _model(
        folder,
        "mistral3",
        text_config=TEXT | text,
        vision_config=VISION | LAYERS | tower,
        image_token_index=3,
        multimodal_projector_bias=text_type == "mistral",
        tie_word_embeddings=text_type == "ministral3",
    )

    def process(text, pictures):
        inputs = images(pictures, patch_size=8, return_tensors="pt")  # a token's side
        rows = [["[IMG]" * (x // 8)] * (y // 8) for y, x in inputs["image_sizes"].tolist()]
        runs = ["[IMG_BREAK]".join(own) + "[IMG_END]" for own in rows]
        return {**inputs, "input_ids": _expanded(tokenizer, text, "[IMG]", runs, 3)["input_ids"]}

    return TinyComposite(folder, model, mark="[IMG]", process=process)
