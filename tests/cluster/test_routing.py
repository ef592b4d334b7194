import pytest

from tests.support.commands import user
from treadle.cluster import routing
from treadle.cluster.routing import PrefixRouter, prefixes_of

ALL = [0, 1, 2]


@pytest.mark.parametrize(
    "request_for",
    [
        lambda topic, end: {"prompt": f"All about {topic}. " * 20 + end},
        lambda topic, end: {"prompt": [ord(topic)] * 50 + [len(end)]},
        lambda topic, end: {"messages": [{"role": "system", "content": topic}, user(end)]},
        lambda topic, end: {"system": topic, "messages": [user(end)]},
        lambda topic, end: {"instructions": topic, "input": end},
        lambda topic, end: {"messages": [user(topic), *[user("more")] * len(end)]},
        lambda topic, end: {"model": topic, "prompt": "The same. " * 20 + end},
    ],
)
def test_new_prefixes_take_turns_and_known_ones_go_back(request_for):
    router = PrefixRouter(3)
    assert [router.choose(prefixes_of(request_for(topic, "")), ALL) for topic in "abc"] == ALL
    assert [router.choose(prefixes_of(request_for(topic, "?")), ALL) for topic in "ccaba"] == [
        2,
        2,
        0,
        1,
        0,
    ]


def test_a_new_prefix_goes_to_the_idlest():
    router = PrefixRouter(3)
    router.load[:] = 2, 1, 2
    assert router.choose(prefixes_of({"prompt": "new"}), ALL) == 1


def test_a_popular_prefix_spreads_and_each_conversation_then_stays():
    router, homes = PrefixRouter(3), []
    for number in range(60):
        homes.append(
            router.choose(prefixes_of({"system": "shared", "messages": [user(str(number))]}), ALL)
        )
        router.load[homes[-1]] += 1
    assert homes[:9] == [0] * 9
    assert router.load == [20, 20, 20]
    for number, home in enumerate(homes):
        messages = [user(str(number)), user("and then?")]
        assert router.choose(prefixes_of({"system": "shared", "messages": messages}), ALL) == home


def test_a_replica_that_is_down_is_passed_over():
    router = PrefixRouter(3)
    assert router.choose(prefixes_of({"prompt": "a"}), ALL) == 0
    assert router.choose(prefixes_of({"prompt": "a"}), [2]) == 2


def test_old_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED", 2)
    router = PrefixRouter(3)
    assert [router.choose(prefixes_of({"prompt": text}), ALL) for text in "abcda"] == [
        0,
        1,
        2,
        0,
        1,
    ]


@pytest.mark.parametrize("value", [None, 3, [], [None], {"a": 1}, [[1], 2], "\ud800"])
def test_a_malformed_request_is_left_for_a_replica_to_refuse(value):
    assert PrefixRouter(3).choose(prefixes_of({"model": value, "messages": value}), [1]) == 1
