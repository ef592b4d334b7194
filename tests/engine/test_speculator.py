"""The speculator's choices, on a machine whose clock and whose guesses a test makes up."""

import random
from array import array
from types import SimpleNamespace

import pytest

from treadle.engine.speculation import speculator as module
from treadle.engine.speculation.proposer import Guess, Proposer
from treadle.engine.speculation.speculator import Speculator
from treadle.scheduling import Batch, Row


def flat(rows):
    return 1 + 0.01 * rows


def cpu(rows):
    return max(1 + 0.04 * rows, 0.26 * rows)


def linear(rows):
    return rows


def fast_path(rows):
    """Any draft takes a step off its captured graph."""
    return 1 if rows == 1 else 3


class FakeRequest:
    can_draft, matcher, prompt_length, max_new_tokens = True, None, 1, 10**6

    def __init__(self, number, salt):
        self.id, self.tokens = number, array("i", [1])
        self.prompt = SimpleNamespace(salt=salt, cache=None)
        self.options = SimpleNamespace(eos_token_ids=())


class Guesser(Proposer):
    """The model always draws 1, and this guesses so with a given chance."""

    def __init__(self, machine, chance, confidence=0.7, seconds=0):
        self.machine, self.chance, self.confidence = machine, chance, confidence
        self.seconds, self.runs_model = seconds, seconds > 0

    def propose(self, drafts):
        self.machine.now += self.seconds
        is_right = [self.machine.random.random() < self.chance for _ in drafts]
        return [Guess(int(each), self.confidence) for each in is_right]


class Machine:
    """Runs made-up steps, whose times are noisy."""

    def __init__(self, monkeypatch, cost, *guessers, is_recurrent=False):
        self.now, self.cost, self.random, self.requests = 0.0, cost, random.Random(0), 0
        self.guessers, self.is_recurrent = [Guesser(self, *g) for g in guessers], is_recurrent
        self.speculator = Speculator(self.guessers, prefix_cache=True, is_recurrent=is_recurrent)
        monkeypatch.setattr(module, "perf_counter", lambda: self.now)

    def speedup(self, streams=1, steps=600, salt=None):
        requests = [FakeRequest(self.requests + i, salt) for i in range(streams)]
        self.requests += streams
        start, fed = self.now, dict.fromkeys(requests, 1)
        for _ in range(steps):
            drafts, rows, drawn = self.speculator.drafts(), [], {}
            for request in requests:
                draft = drafts.get(request.id, [])
                tokens = [1] * (fed[request] if self.is_recurrent else 1) + draft
                rows.append(Row(request.id, tokens, 0, (), 1 + len(draft), drafts=len(draft)))
                fed[request] = drawn[request] = [*draft, 0].index(0) + 1
                request.tokens.extend([1] * drawn[request])
            self.now += self.cost(sum(len(r.tokens) for r in rows)) * self.random.gauss(1, 0.04)
            self.speculator.record(Batch(tuple(rows), kind="decode"), drawn)
        for request in requests:
            self.speculator.forget(request)
        tokens = sum(len(request.tokens) - 1 for request in requests)
        return tokens / streams * self.cost(streams) / (self.now - start)


def best_speedup(cost, chance, seconds=0):
    """That of the best fixed length, for one who knows the costs and the chance."""
    return max(
        sum(chance**i for i in range(n + 1)) * cost(1) / (cost(n + 1) + n * seconds)
        for n in range(32)
    )


@pytest.mark.parametrize("cost", [flat, cpu, linear, fast_path])
@pytest.mark.parametrize("chance", [0.05, 0.6, 0.95])
@pytest.mark.parametrize("seconds", [0, 0.1])
def test_it_comes_near_the_best_length_and_hardly_loses(monkeypatch, cost, chance, seconds):
    speedup = Machine(monkeypatch, cost, (chance, 0.7, seconds)).speedup()
    assert speedup > max(0.96, 0.75 * best_speedup(cost, chance, seconds))


@pytest.mark.parametrize("chance", [0.2, 0.6])
def test_full_steps_are_left_alone(monkeypatch, chance):
    assert Machine(monkeypatch, cpu, (chance, 0.5)).speedup(streams=16, steps=100) > 0.99


def test_many_streams_draft_where_rows_prove_cheap(monkeypatch):
    assert Machine(monkeypatch, flat, (0.95, 0.93)).speedup(streams=16, steps=100) > 2


def test_a_recurrent_model_counts_the_rows_that_it_must_feed_again(monkeypatch):
    def steep(rows):
        return 0.5 + 0.5 * rows

    assert Machine(monkeypatch, steep, (0.7,), is_recurrent=True).speedup() > 0.97
    assert Machine(monkeypatch, flat, (0.9,), is_recurrent=True).speedup() > 4


def test_a_model_as_slow_as_the_target_is_given_up(monkeypatch):
    assert Machine(monkeypatch, cpu, (0.7, 0.7, 1.0)).speedup(steps=2000) > 0.98


def test_a_free_source_that_is_as_good_spares_the_model(monkeypatch):
    speedup = Machine(monkeypatch, cpu, (0.9, 0.9, 0.3), (0.9, 0.9)).speedup()
    assert speedup > 0.9 * best_speedup(cpu, 0.9) > best_speedup(cpu, 0.9, 0.3)


def test_a_source_that_gets_better_is_tried_again(monkeypatch):
    machine = Machine(monkeypatch, cpu, (0.0, 0.7, 0.1))
    machine.speedup()
    machine.guessers[0].chance = 0.9
    assert machine.speedup(steps=1000) > 1.5


def test_acceptance_is_learnt_within_a_salt_alone(monkeypatch):
    def first_draft(salt, earlier_steps=30):
        machine = Machine(monkeypatch, cpu, (0.0,))
        monkeypatch.setattr(module, "perf_counter", lambda: 0.0)
        machine.speedup(steps=earlier_steps, salt="theirs")
        before = machine.speculator.drafted
        machine.speedup(steps=2, salt=salt)
        return machine.speculator.drafted - before

    assert first_draft("theirs") < first_draft("ours") == first_draft("ours", earlier_steps=1)
