"""Options that many prompts share are checked and built once."""

import threading
from collections import UserDict

import pytest

from tests.engine.test_tools import ASK, JSON, TOOLS, model_of
from treadle import InputError, QueueFullError
from treadle.engine.requests.builder import RequestBuilder

__all__ = ["model_of"]


class Counted(UserDict):
    reads = 0

    def __iter__(self):
        self.reads += 1
        return super().__iter__()


@pytest.fixture
def built(monkeypatch):
    """The first reply to each prompt."""
    replies, original = [], RequestBuilder.replies

    def recording(*arguments, **more):
        replies.append((group := original(*arguments, **more))[0])
        return group

    monkeypatch.setattr(RequestBuilder, "replies", recording)
    return replies


def in_a_batch(model, count, options):
    model.generate_batch([ASK] * count, [{"seed": i} for i in range(count)], **options)


def in_a_manager(model, count, options):
    with model.manager() as manager:
        manager.add_requests([ASK] * count, **options)


@pytest.mark.parametrize("run", [in_a_batch, in_a_manager])
@pytest.mark.parametrize("more", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_shared_options_are_read_as_often_for_many_prompts_as_for_one(run, more, model_of, built):
    def reads(count):
        bias, form = Counted(dict.fromkeys(range(270), 0.5)), Counted(JSON)
        options = {"logit_bias": bias, "response_format": form, "max_new_tokens": 2}
        run(model_of("hermes"), count, options | more)
        return bias.reads, form.reads

    assert reads(1) == reads(10) >= (1, 1)
    assert len({id(reply.sampling.logit_bias) for reply in built[1:]}) == 1
    assert len({reply.sampling.seed for reply in built[1:]}) == 10


def test_a_prompt_overrides_what_was_built_for_the_others(model_of):
    shared = {"logit_bias": {2: 100, 70: 90, 71: 80}, "min_tokens": 2, "temperature": 0}
    own = [None, {"stop_token_ids": [70]}, {"min_tokens": None}, {"max_new_tokens": 1}, None]
    results = model_of().generate_batch(["a"] * 5, own, **shared)
    assert [out.token_ids for out in results] == [[70, 70, 2], [71, 71, 2], [2], [], [70, 70, 2]]
    assert "min_tokens is 2" in results[3].error


def test_a_cancel_ends_the_preparation_and_queues_nothing(model_of, built):
    class Leaving(threading.Event):
        def is_set(self):
            return len(built) >= 3

    model = model_of()
    steps = model.stats().steps
    with model.manager() as manager:
        assert manager.add_requests(["a"] * 100, cancel=Leaving()) == []
        with pytest.raises(InputError, match=r"cancel must be a threading\.Event"):
            manager.add_requests(["a"], cancel=True)
    assert (len(built), model.stats().steps) == (3, steps)


def test_a_full_queue_is_refused_before_anything_is_built(model_of, built):
    with pytest.raises(QueueFullError):
        model_of().manager(max_queue_size=2).add_requests(["a"] * 3)
    assert not built
