"""Speculative decoding: drafts of requests' next tokens, for the model to check in one step."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Protocol

from treadle.backends import Backend
from treadle.engine.kv_transfer import apply_moves
from treadle.engine.request import GenerateRequest
from treadle.scheduling import Batch, Limits, Scheduler

# Up to about this many rows, a step waits on memory and more rows cost little. Beyond, it is full.
_CHEAP_ROWS = 16
_NGRAM = 3


class Drafter(Protocol):
    """Guesses how replies go on."""

    def draft(self, wanted: Mapping[GenerateRequest, int]) -> dict[int, list[int]]:
        """Gives at most the wanted number of tokens for each request, by its id."""

    def forget(self, request: GenerateRequest) -> None:
        """Drops what it keeps for a request that has ended."""


@dataclass
class _DraftRecord:
    """How one request's drafts have fared."""

    length: int = 2  # of its next draft
    rest: int = 0  # steps to go without drafting
    misses: int = 0  # drafts in a row that gained nothing


class Speculator:
    """Decides how much to draft for each request: more after a hit, and a rest after misses."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._records: dict[GenerateRequest, _DraftRecord] = {}
        self._decoding: dict[GenerateRequest, None] = {}  # those that drew in the last step
        self.drafted = self.accepted = 0

    def drafts(self) -> dict[int, list[int]]:
        """The drafts for the next step, by request id."""
        share = _CHEAP_ROWS // max(len(self._decoding), 1) - 1
        wanted = {}
        for request in self._decoding if share > 0 else ():
            record = self._records.get(request) or self._records.setdefault(request, _DraftRecord())
            if record.rest:
                record.rest -= 1
            elif request.can_draft:
                wanted[request] = min(record.length, share)
        return self._drafter.draft(wanted) if wanted else {}

    def record(self, batch: Batch, new: Mapping[GenerateRequest, list[int]]) -> None:
        """Learns from the tokens that each request took from a step."""
        self._decoding = dict.fromkeys(new)
        drafted = {row.request_id: row.drafts for row in batch.rows if row.drafts}
        for request, tokens in new.items() if drafted else ():
            if request.id in drafted:
                self._judge(request, drafted[request.id], len(tokens) - 1)

    def forget(self, request: GenerateRequest) -> None:
        """Drops what it keeps for a request that has ended."""
        self._records.pop(request, None)
        self._decoding.pop(request, None)
        self._drafter.forget(request)

    def close(self) -> None:
        """Frees any draft model."""
        del self._drafter

    def _judge(self, request: GenerateRequest, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        record = self._records[request]
        record.length = (
            min(max(record.length, 2 * drafted), _CHEAP_ROWS)
            if accepted == drafted
            else accepted + 1
        )
        record.misses = 0 if accepted else record.misses + 1
        record.rest = min(2**record.misses - 1, 64)


@dataclass
class _NgramMatch:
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
        self._matches: dict[GenerateRequest, tuple[_NgramMatch, list[int]]] = {}

    def draft(self, wanted: Mapping[GenerateRequest, int]) -> dict[int, list[int]]:
        drafts = {}
        for request, most in wanted.items():
            if request not in self._matches:
                self._matches[request] = _NgramMatch(), []
            match, tokens = self._matches[request]
            known = len(tokens)
            tokens += request.tokens[known:]
            match.catch_up(tokens, known)
            if match.run > _NGRAM:
                drafts[request.id] = tokens[match.source : match.source + min(most, match.run - 2)]
        return drafts

    def forget(self, request: GenerateRequest) -> None:
        self._matches.pop(request, None)


class ModelDrafter:
    """Runs a smaller model ahead, with the reply's own seed so that the two tend to agree.

    Each draft is a new request, and the prefix cache makes it cost only the new tokens.
    """

    def __init__(self, backend: Backend, limits: Limits, vocab_size: int) -> None:
        self._backend, self._vocab_size = backend, vocab_size  # ids that both models have
        self._limits, self._scheduler = limits, Scheduler(**asdict(limits))
        self._longest = limits.max_length

    def draft(self, wanted: Mapping[GenerateRequest, int]) -> dict[int, list[int]]:
        requests: dict[Hashable, GenerateRequest] = {
            request.id: request for request in wanted if self._can_draft(request)
        }
        drafts: dict[int, list[int]] = {request.id: [] for request in requests.values()}
        for request in requests.values():
            length = len(request.tokens)
            self._scheduler.submit(
                request.id, request.tokens, wanted[request], checkpoints=[length], group="drafts"
            )
        try:
            for _ in range(max(wanted.values())):  # so a long prompt is read over several steps
                self._step(requests, drafts)
        except Exception:  # drafts are only guesses, so no reply fails for want of them
            self._scheduler = Scheduler(**asdict(self._limits))
            self._scheduler.clear_cache()  # which trims what the last one's groups took
            return {}
        for request_id in requests:
            self._scheduler.cancel(request_id)
        self._scheduler.pop_finished()
        return drafts

    def forget(self, request: GenerateRequest) -> None:
        """Does nothing, as its prefix cache evicts by itself."""

    def _can_draft(self, request: GenerateRequest) -> bool:
        bias = request.sampling.logit_bias
        biased = request.options.once("last biased id", lambda: max(bias, default=(0, 0))[0])
        has_ids = max(biased, *request.tokens) < self._vocab_size
        return has_ids and not request.inputs and len(request.tokens) < self._longest

    def _step(
        self, requests: Mapping[Hashable, GenerateRequest], drafts: dict[int, list[int]]
    ) -> None:
        batch = self._scheduler.schedule()
        if batch is None:
            return
        apply_moves(batch, self._backend.caches, {})
        self._backend.forward(batch, {}, lambda: False)
        ready = [requests[row.request_id] for row in batch.rows if row.logit_count]
        tokens = self._backend.sample(
            [request.draw(i, drafts[request.id]) for i, request in enumerate(ready)]
        )
        for request, token in zip(ready, tokens, strict=True):
            if token is None or token >= self._vocab_size:
                self._scheduler.cancel(request.id)
            else:
                drafts[request.id].append(token)
        self._scheduler.complete_batch(
            batch, {request.id: drafts[request.id][-1:] for request in ready}
        )
