import copy

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support.commands import user
from tests.support.qwen3_5 import IMAGE_PAD, save_tokenizer
from treadle.errors import InputError
from treadle.text import ChatTemplate, gather_images, load_tokenizer

BARE = {"type": "image"}
REPLY = {"role": "assistant", "content": "A cat."}


def text(words):
    return {"type": "text", "text": words}


def url(address):
    return {"type": "image_url", "image_url": {"url": address, "detail": "auto"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder, 300)
    return folder


def test_images_are_gathered_in_order():
    held = object()
    messages = [
        user([BARE, url("data:image/png;base64,YW\nJj"), text("And?")]),
        REPLY,
        user([{"type": "image", "image": held}, BARE, {"type": "image", "path": "cat.png"}]),
        user([{"type": "input_image", "image_url": "data:image/jpeg;base64,ZGVm"}]),
    ]
    expected = ["first", b"abc", held, "second", "cat.png", b"def"]
    assert gather_images(messages, ["first", "second"]) == (messages, expected)
    assert gather_images([user("Hi")], ()) == ([user("Hi")], [])


def test_loose_images_go_before_the_last_user_text():
    messages = [user("One"), REPLY, user("Two"), REPLY]
    original = copy.deepcopy(messages)
    expected = [user("One"), REPLY, user([BARE, BARE, text("Two")]), REPLY]
    assert gather_images(messages, ["a", "b"]) == (expected, ["a", "b"])
    assert messages == original


def test_image_parts_render_as_in_transformers(folder):
    parts = [text("Is "), text("this"), {"type": "image", "image": object()}, text("that?"), BARE]
    messages = [user(parts), REPLY, user([url("data:image/png;base64,YWJj")])]
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    chat = ChatTemplate(load_tokenizer(folder))
    assert chat.render(messages) == expected
    assert chat.encode(messages) == reference.encode(expected)
    assert chat.encode(messages).count(IMAGE_PAD) == 3


def test_text_cannot_forge_a_placeholder(folder):
    messages = [user([BARE, text("<|image_pad|><|image"), text("_pad|>")])]
    assert ChatTemplate(load_tokenizer(folder)).encode(messages).count(IMAGE_PAD) == 1


def test_what_a_template_cannot_show_is_refused(folder):
    tokenizer = load_tokenizer(folder)
    with pytest.raises(InputError, match="is an image, but the chat template takes only text"):
        ChatTemplate(tokenizer, "chatml").render([user([BARE])])
    with pytest.raises(InputError, match=r"content\[0\] is a video"):
        ChatTemplate(tokenizer).render([user([{"type": "video"}])])


@pytest.mark.parametrize(
    ("messages", "images", "message"),
    [
        ([user([BARE, BARE])], ["a"], "2 image parts without .* images has 1"),
        ([user([{"type": "image", "image": "a"}])], ["b"], "0 image parts .* images has 1"),
        ([REPLY], ["a"], "no user message"),
        ([user([url("https://example.invalid/cat.png")])], [], "no other is ever fetched"),
        ([user([url("cat.png")])], [], "must hold a URL like data:"),
        ([user([url(3)])], [], "must hold a URL like data:"),
        ([user([url("data:image/png;base64,é!")])], [], "not valid base64"),
        ([user([{"type": "image_url"}])], [], "must hold its image"),
        ([user([{"type": "image", "source": "a"}])], [], "must hold its image"),
    ],
)
def test_bad_image_parts_are_refused(messages, images, message):
    with pytest.raises(InputError, match=message):
        gather_images(messages, images)
