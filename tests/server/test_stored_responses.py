"""Later requests name a response or its items, and get what the whole history would give."""

import openai
import pytest

from tests.support.commands import user
from tests.support.exchanges import HELLO, WEATHER_FUNCTION, refusal, valid
from treadle.server.api_error import ApiError
from treadle.server.stores import ResponseStore, ResponseStoreView

TOOLS = [{"type": "function", **WEATHER_FUNCTION}]
CALLING = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 300}


def create(client, given, thinking=0, **options):
    extra = {"seed": 3, "thinking_budget": thinking}
    options = {"model": "m", "input": given, "max_output_tokens": 8, "extra_body": extra} | options
    made = client.responses.create(**options)
    return list(made)[-1].response if options.get("stream") else made


def outcome(response):
    return response.output_text, response.usage.input_tokens


def references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


@pytest.mark.parametrize("stream", [False, True])
def test_references_and_a_previous_id_stand_for_the_history(served, stream):
    client = served.openai
    first = create(client, HELLO, 8, tools=TOOLS, **CALLING, instructions="Go.", stream=stream)
    thought, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    history = [*HELLO, thought, call, result]
    second = create(client, [result], tools=TOOLS, previous_response_id=first.id, stream=stream)
    assert second.previous_response_id == first.id
    assert outcome(second) == outcome(create(client, history, tools=TOOLS))
    named = [*HELLO, *references(first), result]
    assert outcome(second) == outcome(create(client, named, tools=TOOLS))

    expected = outcome(create(client, [*history, *second.output, user("And?")]))
    assert outcome(create(client, "And?", previous_response_id=second.id)) == expected
    untyped = [{"id": item.id} for item in second.output]
    assert outcome(create(client, [*named, *untyped, user("And?")])) == expected
    talk = client.conversations.create(items=[*named, *references(second)])
    assert outcome(create(client, "And?", conversation=talk.id)) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_can_be_fetched_until_it_is_deleted(served, stream):
    made = create(served.openai, "Hi", stream=stream, metadata={"a": "b"}, top_logprobs=1)
    assert valid(served.openai.responses.retrieve(made.id)).to_dict() == made.to_dict()
    served.openai.responses.delete(made.id)
    assert_unknown(served.openai, made)


def assert_unknown(client, response):
    assert response.output
    for attempt in (
        lambda: client.responses.retrieve(response.id),
        lambda: client.responses.delete(response.id),
        lambda: create(client, "And?", previous_response_id=response.id),
        lambda: create(client, [*HELLO, *references(response), *HELLO]),
    ):
        with pytest.raises(openai.NotFoundError, match="there is no stored"):
            attempt()


def test_nothing_is_kept_unasked_or_shown_to_another_key(served):
    assert_unknown(served.openai, create(served.openai, "Hi", store=False))
    made = create(served.openai, "Hi")
    assert_unknown(served.openai.with_options(api_key="another"), made)
    assert served.openai.responses.retrieve(made.id).store


def test_a_request_has_one_history(served):
    body = {"input": "Hi", "previous_response_id": "resp_1", "conversation": "conv_1"}
    assert "send one" in refusal(served.http.post("/v1/responses", json=body))


def keep(store, name, size):
    item = {"id": f"item {name}", "type": "reasoning"}
    return store.keep({"id": name, "output": [item]}, [user("x" * size)])


def test_a_full_store_takes_from_the_key_that_holds_the_most():
    store = ResponseStore(2**20)
    modest, greedy = ResponseStoreView(store, b"modest"), ResponseStoreView(store, b"greedy")
    keep(modest, "old", 100)
    for number in range(50):
        assert keep(greedy, str(number), 100_000)
        greedy.response("0")
    kept = [number for number in range(50) if store.holds(str(number))]
    assert kept == [0, 46, 47, 48, 49]
    assert modest.response("old").messages == [user("x" * 100)]
    assert greedy.item("item 1")  # it outlasts its response
    assert not keep(greedy, "huge", 2**20)
    with pytest.raises(ApiError, match="no stored response"):
        greedy.response("huge")
