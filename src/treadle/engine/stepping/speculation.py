"""Guesses at replies' next tokens, for the model to check several in one step."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Protocol

from treadle.backends import Backend
from treadle.engine.kv_transfer import apply_moves
from treadle.engine.requests.reply import Reply
from treadle.engine.stepping.step import Step
from treadle.scheduling import Limits, Scheduler

# Up to about this many rows, a step waits on memory and more rows cost little. Beyond, it is full.
_CHEAP_ROWS = 16
_NGRAM = 3


class Drafter(Protocol):
    def draft(self, wanted: Mapping[Reply, int]) -> dict[int, list[int]]:
        """At most so many tokens for each reply, by its id."""

    def forget(self, reply: Reply) -> None: ...


@dataclass
class _Record:
    length: int = 2  # of its next draft
    rest: int = 0  # steps to go without drafting
    misses: int = 0  # drafts in a row that gained nothing


class Speculation:
    """Draft lengths follow each reply's own luck: longer after a hit, a rest after misses."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._records: dict[Reply, _Record] = {}
        self._decoding: dict[Reply, None] = {}  # those that drew in the last step
        self.drafted = self.accepted = 0

    def drafts(self) -> dict[int, list[int]]:
        share = _CHEAP_ROWS // max(len(self._decoding), 1) - 1
        wanted = {}
        for reply in self._decoding if share > 0 else ():
            record = self._records.get(reply) or self._records.setdefault(reply, _Record())
            if record.rest:
                record.rest -= 1
            elif not reply.needs_last_token:
                wanted[reply] = min(record.length, share)
        return self._drafter.draft(wanted) if wanted else {}

    def record(self, step: Step) -> None:
        self._decoding = dict.fromkeys(step.replies)
        for row, request in step.rows:
            if row.drafts and isinstance(request, Reply) and request.id in step.gained:
                self._judge(request, row.drafts, len(step.gained[request.id]) - 1)

    def forget(self, reply: Reply) -> None:
        self._records.pop(reply, None)
        self._decoding.pop(reply, None)
        self._drafter.forget(reply)

    def close(self) -> None:
        del self._drafter

    def _judge(self, reply: Reply, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        record = self._records[reply]
        record.length = (
            min(max(record.length, 2 * drafted), _CHEAP_ROWS)
            if accepted == drafted
            else accepted + 1
        )
        record.misses = 0 if accepted else record.misses + 1
        record.rest = min(2**record.misses - 1, 64)


@dataclass
class _Passage:
    """Follows the earlier passage, if any, that a sequence's end repeats."""

    after: dict[tuple[int, ...], int] = field(default_factory=dict)  # an n-gram's latest end
    source: int = 0  # where the passage goes on
    run: int = 0  # how many tokens it has matched

    def catch_up(self, tokens: list[int], new_from: int) -> None:
        for end in range(max(new_from + 1, _NGRAM), len(tokens) + 1):
            gram = tuple(tokens[end - _NGRAM : end])
            if self.run and tokens[self.source] == gram[-1]:
                self.source, self.run = self.source + 1, self.run + 1
            else:
                self.source = self.after.get(gram, 0)
                self.run = _NGRAM if self.source else 0
            self.after[gram] = end


class NgramDrafter:
    """Guesses that a repeated passage goes on as before. The longer the match, the bolder."""

    def __init__(self) -> None:
        self._passages: dict[Reply, tuple[_Passage, list[int]]] = {}

    def draft(self, wanted: Mapping[Reply, int]) -> dict[int, list[int]]:
        drafts = {}
        for reply, most in wanted.items():
            if reply not in self._passages:
                self._passages[reply] = _Passage(), []
            passage, tokens = self._passages[reply]
            known = len(tokens)
            tokens += reply.tokens[known:]
            passage.catch_up(tokens, known)
            if passage.run > _NGRAM:
                drafts[reply.id] = tokens[
                    passage.source : passage.source + min(most, passage.run - 2)
                ]
        return drafts

    def forget(self, reply: Reply) -> None:
        self._passages.pop(reply, None)


class ModelDrafter:
    """Runs a smaller model ahead, with the reply's own seed so that the two tend to agree.

    Each draft is a new request, and the prefix cache makes it cost only the new tokens.
    """

    def __init__(self, backend: Backend, limits: Limits, vocab_size: int) -> None:
        self._backend, self._vocab_size = backend, vocab_size  # ids that both models have
        self._limits, self._scheduler = limits, Scheduler(**asdict(limits))
        self._longest = min(limits.max_sequence_length or limits.pool_tokens, limits.pool_tokens)

    def draft(self, wanted: Mapping[Reply, int]) -> dict[int, list[int]]:
        replies: dict[Hashable, Reply] = {
            reply.id: reply for reply in wanted if self._can_draft(reply)
        }
        drafts: dict[int, list[int]] = {reply.id: [] for reply in replies.values()}
        for reply in replies.values():
            length = len(reply.tokens)
            self._scheduler.submit(
                reply.id, reply.tokens, wanted[reply], checkpoints=[length], group="drafts"
            )
        try:
            for _ in range(max(wanted.values())):  # so a long prompt is read over several steps
                self._step(replies, drafts)
        except Exception:  # drafts are only guesses, so no reply fails for want of them
            self._scheduler = Scheduler(**asdict(self._limits))
            return {}
        for request_id in replies:
            self._scheduler.cancel(request_id)
        self._scheduler.pop_finished()
        return drafts

    def forget(self, reply: Reply) -> None:
        """The cache evicts by itself."""

    def _can_draft(self, reply: Reply) -> bool:
        bias = reply.sampling.logit_bias
        biased = reply.options.once("last biased id", lambda: max(bias, default=(0, 0))[0])
        has_ids = max(biased, *reply.tokens) < self._vocab_size
        return has_ids and not reply.media and len(reply.tokens) < self._longest

    def _step(self, replies: Mapping[Hashable, Reply], drafts: dict[int, list[int]]) -> None:
        batch = self._scheduler.schedule()
        if batch is None:
            return
        apply_moves(batch, self._backend.caches, {})
        self._backend.forward(batch, {}, lambda: False)
        ready = [replies[row.request_id] for row in batch.rows if row.logit_count]
        tokens = self._backend.sample(
            [reply.draw(i, drafts[reply.id]) for i, reply in enumerate(ready)]
        )
        for reply, token in zip(ready, tokens, strict=True):
            if token is None or token >= self._vocab_size:
                self._scheduler.cancel(reply.id)
            else:
                drafts[reply.id].append(token)
        self._scheduler.complete_batch(batch, {reply.id: drafts[reply.id][-1:] for reply in ready})
