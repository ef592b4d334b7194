"""Decides, step by step, which guesses are worth their rows.

A guess stands only if all before it do, so its worth in tokens is the product of their chances. Its
price is the time that it adds, in the tokens that this time would have given otherwise.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter

from treadle.backends import Backend
from treadle.engine.grammar_waitlist import look_ahead
from treadle.engine.request import GenerateRequest, Request
from treadle.engine.speculation.acceptance import Acceptance
from treadle.engine.speculation.costs import MOST_EXTRA_ROWS, StepCosts
from treadle.engine.speculation.proposer import Draft, Guess, Proposer, cache_scope
from treadle.scheduling import Batch
from treadle.text.grammar.masks import has_token

LONGEST_DRAFT = 31
_MOST_SEQUENCES = 32  # beyond, a step has no time to spare, and Python's share would grow
_KEPT_SCOPES = 64
_FADE_STEPS = 32
_CAUTION = 0.92  # drafts that look best by noisy estimates are worth less than they look
_PACE_MEMORY = 0.85  # the weight of all earlier steps against the last


@dataclass(eq=False, slots=True)
class _Reply:
    """A request that decodes: its latest draft, and how the earlier ones fared."""

    acceptance: Acceptance
    draft: Draft
    start: int = 0  # the tokens that the request had when the draft was begun
    worths: list[float] = field(default_factory=list)  # for each token, the chance that it stands
    # All guesses for the draft, taken or not: the place in it, the proposer, and the guess.
    offers: list[tuple[int, int, Guess]] = field(default_factory=list)
    tokens: float = 1.0  # that it gets from a step, lately
    cost: float = 1.0  # of those steps
    steps: int = 0

    @property
    def worth(self) -> float:
        """The chance that the whole draft stands."""
        return self.worths[-1] if self.worths else 1.0

    def begin_draft(self) -> None:
        """First learns from the last draft's guesses, as far as tokens have been drawn since."""
        request, drafted = self.draft.request, self.draft.tokens
        drawn = request.tokens[self.start : self.start + len(drafted) + 1].tolist()
        for place, proposer, (token, confidence) in self.offers:
            if place < len(drawn) and drawn[:place] == drafted[:place]:
                self.acceptance.record(proposer, confidence, is_right=token == drawn[place])
        self.draft = Draft(request, [], request.matcher.allowed if request.matcher else None)
        self.start, self.worths, self.offers = len(request.tokens), [], []


_Choices = dict[_Reply, tuple[float, int]]  # the best next token of each draft, after its chance


class Speculator:
    """Grows drafts from its proposers while they pay, by measured cost and measured acceptance."""

    def __init__(
        self, proposers: Sequence[Proposer], *, prefix_cache: bool, is_recurrent: bool
    ) -> None:
        self.proposers = sorted(proposers, key=lambda proposer: proposer.runs_model)
        self.observers = [proposer for proposer in proposers if proposer.observes]
        self.drafted = self.accepted = self.drafting_steps = 0
        self._prefix_cache, self._is_recurrent = prefix_cache, is_recurrent
        self._scopes: OrderedDict[Hashable, Acceptance] = OrderedDict()  # the latest last
        self._all_costs: dict[int, StepCosts] = {}  # by the number of sequences
        self._replies: dict[Hashable, _Reply] = {}  # by request id
        self._failed: set[Proposer] = set()

        # What the last step tells of the next.
        self._decoding: list[_Reply] = []
        self._costs = self._costs_of(1)
        self._pace = 1.0  # the tokens that are drawn in the time of a step without drafts
        self._owed_rows = 0  # drafts that stood, which a recurrent state has yet to be fed
        self._timed: list[_Reply] = []  # those of the last step whose time was recorded

        self._started = 0.0
        self._calls: list[tuple[int, float]] = []  # of models, for this step: proposer and seconds

    def drafts(self, *, may_draft: bool = True) -> dict[int, list[int]]:
        """Starts timing a step, and gives its drafts by request id."""
        self._started, self._calls = perf_counter(), []
        replies = growing = self._begin_drafts() if may_draft else []
        rows, models = self._owed_rows, self._paying_models(replies)
        while growing and (choices := self._choose(growing, rows, models)):
            growing = self._extend(choices, rows)
            rows += len(growing)
        if rows == self._owed_rows:
            return {}
        ranked = [(worth, reply) for reply in replies for worth in reply.worths]
        ranked.sort(key=lambda pair: -pair[0])
        drafts: dict[int, list[int]] = {}
        for _, reply in ranked[: self._paying_rows([worth for worth, _ in ranked])]:
            taken = drafts.setdefault(reply.draft.request.id, [])
            taken.append(reply.draft.tokens[len(taken)])
        return drafts

    def is_promising(self) -> bool:
        """Whether drafts look worth waiting for the tokens that a device is still drawing."""
        if not (replies := self._begin_drafts()):
            return False
        rows, models = self._owed_rows, self._paying_models(replies)
        choices = self._choose(replies, rows, [])
        return self._would_pay([chance for chance, _ in choices.values()], 0) or any(
            self._worth_asking(index, replies, choices, rows) for index in models
        )

    def observe(self, batch: Batch, requests: Mapping[Hashable, Request], target: Backend) -> None:
        """Shows a step to the proposers that read the model's outputs."""
        for proposer in self.observers:
            try:
                proposer.observe(batch, requests, target)
            except Exception:
                self._recover(proposer)

    def drop_step(self) -> None:
        """After a step that was not completed, what the observers saw last is out of date."""
        for proposer in self.observers:
            proposer.clear()

    def record(
        self, batch: Batch, drawn: Mapping[GenerateRequest, int], *, is_timed: bool = True
    ) -> None:
        """Learns from a step, and from how many tokens each request drew in it."""
        seconds = perf_counter() - self._started - sum(seconds for _, seconds in self._calls)
        extra_rows = self._owed_rows = 0
        if batch.kind == "decode":
            extra_rows = min(sum(len(row.tokens) - 1 for row in batch.rows), MOST_EXTRA_ROWS)
        if drafted := sum(row.drafts for row in batch.rows):
            accepted = sum(drawn.values()) - len(drawn)
            self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
            self.drafting_steps += 1
            self._owed_rows = min(accepted, MOST_EXTRA_ROWS) * self._is_recurrent
        # A prompt that is still being read will fill the next step.
        is_reading = batch.kind != "decode" and len(drawn) < len(batch.rows)
        if is_reading or not 0 < len(drawn) <= _MOST_SEQUENCES:
            self._decoding = []
            return
        self._decoding = replies = [self._reply(request) for request in drawn]
        self._costs = costs = self._costs_of(len(replies))
        if batch.kind == "decode" and is_timed and seconds > 0:
            costs.record(extra_rows, seconds, self._calls, follows=replies == self._timed)
            self._timed = replies
        cost = costs.step[extra_rows] + sum(costs.call(index) for index, _ in self._calls)
        self._pace = 0.0
        for reply, tokens in zip(replies, drawn.values(), strict=True):
            reply.tokens += (1 - _PACE_MEMORY) * (tokens - reply.tokens)
            reply.cost += (1 - _PACE_MEMORY) * (cost - reply.cost)
            self._pace += max(reply.tokens / reply.cost, 1)
            reply.steps += 1
            if reply.steps % _FADE_STEPS == 0:
                reply.acceptance.fade()

    def forget(self, request: GenerateRequest) -> None:
        """Drops what it keeps for a request that has ended."""
        if (reply := self._replies.pop(request.id, None)) in self._decoding:
            self._decoding = [each for each in self._decoding if each is not reply]
        self._timed = []
        for proposer in self.proposers:
            proposer.forget(request)

    def clear(self) -> None:
        """Forgets all earlier requests, along with the prefix cache."""
        self._scopes.clear()
        for proposer in self.proposers:
            proposer.clear()

    def close(self) -> None:
        """Frees any draft model."""
        self.proposers, self.observers, self._failed = [], [], set()

    def _begin_drafts(self) -> list[_Reply]:
        if self._costs.needs_plain_step:
            return []
        replies = [reply for reply in self._decoding if reply.draft.request.can_draft]
        for reply in replies:
            reply.begin_draft()
        return replies

    def _paying_models(self, replies: list[_Reply]) -> list[int]:
        """The proposers that run a model, and whose usual drafts would or might pay for that."""
        return [
            index
            for index, proposer in enumerate(self.proposers)
            if replies and proposer.runs_model
            if any(reply.acceptance.is_untried(index) for reply in replies)
            or self._would_pay([r.acceptance.rate(index) for r in replies], self._costs.call(index))
        ]

    def _would_pay(self, chances: list[float], call_cost: float) -> bool:
        """Whether any drafts would gain, if each token of one had the same chance."""
        price = self._pace * call_cost / max(len(chances), 1)
        worths = [chance**length - price for chance in chances for length in range(1, 17)]
        return self._paying_rows(sorted(worths, reverse=True)) > 0

    def _choose(self, replies: list[_Reply], rows: int, models: list[int]) -> _Choices:
        """Asks for the drafts' next tokens. Each of the `models` runs only if that should pay."""
        choices: _Choices = {}
        for index, proposer in enumerate(self.proposers):
            asked = replies
            if proposer.runs_model:
                asked = self._worth_asking(index, replies, choices, rows) if index in models else []
            if not asked:
                continue
            for reply, guess in zip(asked, self._ask(index, asked), strict=True):
                allowed = reply.draft.allowed
                if guess is None or not (allowed is None or has_token(allowed, guess.token)):
                    continue
                reply.offers.append((len(reply.worths), index, guess))
                chance = reply.acceptance.chance(index, guess.confidence)
                if reply not in choices or chance > choices[reply][0]:
                    choices[reply] = chance, guess.token
        return choices

    def _worth_asking(
        self, index: int, replies: list[_Reply], choices: _Choices, rows: int
    ) -> list[_Reply]:
        least, gains = self._least_worth(rows), {}
        for reply in replies:
            in_hand = reply.worth * choices[reply][0] if reply in choices else 0
            if (gain := reply.worth * reply.acceptance.rate(index) - max(in_hand, least)) > 0:
                gains[reply] = gain
        return list(gains) if sum(gains.values()) > self._pace * self._costs.call(index) else []

    def _ask(self, index: int, replies: list[_Reply]) -> Sequence[Guess | None]:
        proposer = self.proposers[index]
        started = perf_counter() if proposer.runs_model else 0
        try:
            return proposer.propose([reply.draft for reply in replies])
        except Exception:
            self._recover(proposer)
            return [None] * len(replies)
        finally:
            if proposer.runs_model:
                self._calls.append((index, perf_counter() - started))

    def _recover(self, proposer: Proposer) -> None:
        """Drafts are only guesses, so no reply fails for want of them. The log tells of it once."""
        if proposer not in self._failed:
            self._failed.add(proposer)
            logging.getLogger("treadle").warning("a source of drafts has failed", exc_info=True)
        proposer.clear()

    def _extend(self, choices: _Choices, rows: int) -> list[_Reply]:
        """Adds the tokens that may be worth a row, and gives the drafts that grew."""
        least, worths = self._least_worth(rows), {}
        for reply, (chance, token) in choices.items():
            request, length = reply.draft.request, len(reply.worths)
            # A reply's last token is never fed to the model, so guessing it saves nothing.
            room = request.prompt_length + request.max_new_tokens - reply.start - 1
            goes_on = token not in request.options.eos_token_ids
            if reply.worth * chance > least and goes_on and length < min(room, LONGEST_DRAFT):
                worths[reply] = reply.worth * chance
        paths = {
            matcher: [*reply.draft.tokens, choices[reply][1]]
            for reply in worths
            if (matcher := reply.draft.request.matcher)
        }
        masks, grown = look_ahead(paths) if paths else {}, []
        for reply, worth in worths.items():
            if matcher := reply.draft.request.matcher:
                if matcher not in masks:  # it is late, or no token would follow
                    continue
                reply.draft.allowed = masks[matcher]
            reply.draft.tokens.append(choices[reply][1])
            reply.worths.append(worth)
            grown.append(reply)
        return grown

    def _least_worth(self, rows: int) -> float:
        """What a token must be worth to pay for a row after so many."""
        price, net = self._pace * self._costs.next_row(rows), self._net_share(rows)
        return price / net if net > 0 else math.inf

    def _net_share(self, rows: int) -> float:
        """What is left of a token that stands, if a recurrent model must be fed it again."""
        return 1 - self._pace * self._costs.next_row(rows) if self._is_recurrent else 1

    def _paying_rows(self, worths: list[float]) -> int:
        """How many of the tokens gain the most. They are in order, the worthiest first."""
        costs = self._costs.step[self._owed_rows :]
        net = _CAUTION * self._net_share(self._owed_rows + sum(w > 0.5 for w in worths) // 2)
        pairs = zip(accumulate(worths, initial=0), costs, strict=False)
        gains = [net * tokens - self._pace * cost for tokens, cost in pairs]
        return gains.index(max(gains))

    def _reply(self, request: GenerateRequest) -> _Reply:
        if request.id not in self._replies:
            key, scope = cache_scope(request, prefix_cache=self._prefix_cache), Acceptance()
            if key != request.id:
                scope = self._scopes[key] = self._scopes.pop(key, scope)
                if len(self._scopes) > _KEPT_SCOPES:
                    self._scopes.popitem(last=False)
            self._replies[request.id] = _Reply(Acceptance(scope), Draft(request))
        return self._replies[request.id]

    def _costs_of(self, sequences: int) -> StepCosts:
        if sequences not in self._all_costs:
            self._all_costs[sequences] = StepCosts(sequences)
        return self._all_costs[sequences]
