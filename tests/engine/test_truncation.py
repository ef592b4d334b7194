"""`truncate_history`: which messages a chat that is too long keeps."""

import pytest

import treadle
from tests.support.commands import user
from treadle.engine.truncation import latest_messages

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


@pytest.mark.parametrize(
    ("roles", "most", "kept"),
    [
        ("suauau", 6, "012345"),
        ("suauau", 5, "0345"),
        ("suauau", 0, "05"),
        ("auau", 3, "123"),
        ("uasuatau", 4, "27"),
        ("suauattatat", 7, "03789A"),
        ("suauattatat", 0, "039A"),
        ("s", 0, "0"),
        ("suatutau", 5, "07"),
        ("suauaut", 0, "03456"),
    ],
)
def test_whole_turns_go_and_then_the_steps_of_the_last(roles, most, kept):
    messages = [{"role": ROLES[role], "content": f"{i:X}"} for i, role in enumerate(roles)]
    found = latest_messages(messages, lambda some: len(some) <= most)
    assert "".join(message["content"] for message in found) == kept


@pytest.mark.parametrize("turns", [1, 2, 255, 256, 257, 1024, 9999, 10_000])
def test_the_work_follows_what_is_kept(turns):
    messages = [{"role": ROLES[role]} for role in "s" + "ua" * 9999 + "u"]
    measured = []

    def fits(some):
        measured.append(len(some))
        return len(some) <= 2 * turns

    found = latest_messages(messages, fits)
    assert found == [messages[0], *messages[1 - 2 * turns :]]
    assert sum(measured) < 2000 + 20 * len(found)


def test_room_is_left_for_the_reply(tiny):
    turn = [user("?" * 20), {"role": "assistant", "content": "!" * 20}]
    history = [*turn * 3000, user("Well?")]
    with treadle.load(tiny.folder, threads=1, kv_cache_mib=8) as model:
        size = model.count_tokens([*turn, user("Well?")]) - model.count_tokens([user("Well?")])
        for asked, room in ((1, 1), (100, 100), (10**6, 512 // 4)):
            out = model.chat(history, truncate_history=True, max_new_tokens=asked, seed=1)
            assert 512 - size < out.prompt_tokens + room <= 512
        assert model.chat([user("?" * 450)], truncate_history=True).prompt_tokens > 450
        with pytest.raises(treadle.InputError, match="the context is 512"):
            model.chat([*turn, user("?" * 600)], truncate_history=True)
