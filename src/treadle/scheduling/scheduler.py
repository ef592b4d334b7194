"""Continuous batching, without phases.

A request has tokens that are known and tokens that are computed, and a step spends its budget
closing the gaps. A prompt is a large gap, a decode a small one, and a preempted request is one
whose computed tokens went back to what the cache still has.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.scheduling.admission import Admission, Restore
from treadle.scheduling.batch import Batch, Finished, Reason
from treadle.scheduling.limits import Limits, check_integer
from treadle.scheduling.memory import Memory
from treadle.scheduling.planner import Planner
from treadle.scheduling.sequence import Sequence


class Scheduler:
    """docs/scheduling.md describes the limits and the executor's part. It is not thread-safe."""

    def __init__(self, *, restore: Restore | None = None, **limits: Any) -> None:
        self.limits = Limits(**limits)
        self._memory = Memory(self.limits)
        self._admission = Admission(self.limits, self._memory, restore)
        self._planner = Planner(self.limits, self._memory, self._admission)
        self._active, self._counts = self._planner.active, self._planner.counts
        self._sequences: dict[Hashable, Sequence] = {}
        self._flights: dict[int, Batch] = {}
        self._finished: list[Finished] = []
        self._awaited: list[Sequence] = []  # whose last token is a stand-in

    def __len__(self) -> int:
        """The requests that have not finished."""
        return len(self._sequences)

    def stats(self) -> dict[str, Any]:
        pages, states = self._memory.pages, self._memory.states
        return vars(self._counts) | {
            "active": len(self._active),
            "waiting": len(self._admission.waiting),
            "admission_waits": self._admission.waiting.waits,
            "free_pages": pages.free,
            "cached_pages": pages.idle,
            "peak_pages": pages.peak,
            "free_state_slots": states.free,
        }

    def submit(
        self,
        request_id: Hashable,
        token_ids: Iterable[int],
        max_new_tokens: int | None = None,
        *,
        eos_token_ids: Collection[int] = (),
        logits_from: int | None = None,
        cache: bool | None = None,
        cache_salt: Hashable = None,
        cache_keys: Iterable[int] | None = None,
        checkpoints: Iterable[int] = (),
        group: Hashable = None,
    ) -> None:
        """Queues a request. With `max_new_tokens=0` it ends once its prompt is computed.

        Under the fair policy, requests with the same `group` have one share between them.
        """
        limits, tokens = self.limits, list(token_ids)
        keys = tokens if cache_keys is None else list(cache_keys)
        longest = min(limits.max_sequence_length or limits.pool_tokens + 1, limits.pool_tokens + 1)
        most = min(longest - (max_new_tokens != 0), limits.pool_tokens)
        logits_from = len(tokens) - 1 if logits_from is None else logits_from
        if request_id in self._sequences:
            raise InputError(f"there is already a request {request_id!r}")
        if not 0 < len(tokens) <= most:
            raise InputError(f"a prompt needs 1 to {most} tokens, not {len(tokens)}")
        if len(keys) != len(tokens) or not 0 <= logits_from < len(tokens):
            raise InputError(f"cache_keys or logits_from does not fit {len(tokens)} tokens")
        if max_new_tokens is not None:
            check_integer("max_new_tokens", max_new_tokens, 0)
            longest = min(longest, len(tokens) + max_new_tokens)
        uses_cache = limits.prefix_cache if cache is None else cache
        name = None if limits.policy != "fair" else object() if group is None else group
        self._sequences[request_id] = Sequence(
            request_id=request_id,
            group=self._admission.waiting.group(name),
            waiting_since=self._counts.steps,
            tokens=tokens,
            keys=keys,
            prompt_length=len(tokens),
            max_length=longest,
            eos_token_ids=eos_token_ids,
            logits_from=logits_from,
            first_logits=logits_from,
            uses_cache=uses_cache,
            salt=cache_salt,
            checkpoints=set(checkpoints) if uses_cache and limits.state_slots else set(),
        )
        self._admission.waiting.add(self._sequences[request_id])

    def cancel(self, request_id: Hashable) -> bool:
        """Ends a request, at once or when its batch returns. False if there is no such request."""
        if s := self._sequences.get(request_id):
            self._end(s, "cancelled")
        return s is not None

    def hold(self, request_id: Hashable, *, is_held: bool) -> None:
        """A held request keeps its place but gets no rows, except on coming back from waiting."""
        if s := self._sequences.get(request_id):
            s.is_held = is_held

    def pop_finished(self) -> list[Finished]:
        finished, self._finished = self._finished, []
        if finished and self._awaited:  # those wait for their last token
            awaited = {s.request_id for s in self._awaited}
            self._finished = [f for f in finished if f.request_id in awaited]
            return [f for f in finished if f.request_id not in awaited]
        return finished

    def schedule(
        self, prefill_tokens: int | None = None, drafts: Mapping[Any, list[int]] | None = None
    ) -> Batch | None:
        """The next batch, or None if nothing can run until another returns or arrives.

        `prefill_tokens` limits the prompts' share of a step in which others decode. `drafts` are
        guesses at decoding requests' next tokens, and are used as far as there is room.
        """
        if len(self._flights) >= self.limits.max_in_flight:
            raise TreadleError(
                f"max_in_flight is {self.limits.max_in_flight}: complete or fail a batch first"
            )
        if batch := self._planner.next_batch(prefill_tokens, drafts):
            self._flights[batch.id] = batch
        return batch

    def complete_batch(self, batch: Batch, tokens: Mapping[Any, int | list[int]]) -> None:
        """Records a step. `tokens` has the next token of each row that reached its last one.

        For a row with drafts it has a list: the drafts that were right, then the model's own token.
        """
        if self._awaited:
            raise TreadleError("fill in the last batch's tokens before completing another")
        self._check_in_flight(batch)
        gains = []
        for row in batch.rows:  # all are checked before anything changes
            s = self._active[row.request_id]
            gains.append((s, row, s.gain(row, tokens.get(row.request_id))))
        del self._flights[batch.id]
        size, recurrent = self.limits.page_size, self.limits.state_slots > 0
        for s, row, new in gains:
            was_decoding = s.decoding
            s.land(row, new, recurrent)
            if s.ending:
                self._finish(s, s.ending)
            elif s.computed in s.checkpoints:
                self._memory.snapshot(s)
            elif not was_decoding or s.computed // size > row.start // size or self.limits.window:
                self._memory.publish(s, with_tail=not was_decoding)

    def complete_ahead(self, batch: Batch, request_ids: list[Hashable]) -> None:
        """Records a step whose tokens are still being drawn, so that the next can be scheduled.

        Until `fill_in`, the token of `request_ids[i]` is `~i`, in the next batch's rows too.
        """
        self._check_in_flight(batch)
        drawing = {row.request_id: self._active[row.request_id] for row in batch.rows}
        if strangers := [each for each in request_ids if each not in drawing]:
            raise InputError(f"batch {batch.id} has no request {strangers[0]!r}")
        self.complete_batch(batch, {each: ~i for i, each in enumerate(request_ids)})
        self._awaited = [drawing[each] for each in request_ids]

    def fill_in(self, tokens: list[int]) -> None:
        """Gives the tokens that `complete_ahead` left open, in its order."""
        if len(tokens) != len(self._awaited):
            raise InputError(f"{len(self._awaited)} tokens are awaited, not {len(tokens)}")
        awaited, self._awaited = self._awaited, []
        ended = {f.request_id: i for i, f in enumerate(self._finished)}
        for s, token in zip(awaited, tokens, strict=True):
            if s.tokens[-1] >= 0:  # it had been cancelled, and gained nothing
                continue
            s.tokens[-1] = s.keys[-1] = token
            if (i := ended.get(s.request_id)) is not None:
                stops = token in s.eos_token_ids and self._finished[i].finish_reason == "length"
                self._finished[i].token_ids[-1] = token
                if stops:
                    self._finished[i] = self._finished[i]._replace(finish_reason="stop")
            elif token in s.eos_token_ids:
                self._end(s, s.ending or "stop")

    def fail_batch(self, batch: Batch) -> None:
        """Ends a batch's requests with `error`. Their pages return; earlier steps stay cached."""
        self._check_in_flight(batch)
        for row in batch.rows:
            s = self._active[row.request_id]
            self._finish(s, s.ending or "error", state_is_sound=False)
        del self._flights[batch.id]

    def clear_cache(self) -> None:
        """Forgets all that was computed, as after a change of weights. Requests start over."""
        if self._flights:
            raise TreadleError("the cache cannot be cleared while a batch is in flight")
        for s in self._admission.waiting:
            self._memory.drop_swap(s)
            s.computed = s.first_page = 0
        for s in reversed(list(self._active.values())):
            self._planner.set_aside(s)
        for s in self._sequences.values():
            if len(s.tokens) == s.prompt_length:  # logits that were already given are outdated too
                s.logits_from = s.first_logits
        self._memory.clear()

    def resize(self, pages: int) -> None:
        """Changes the pool's size. Pages that were ever used, or that requests may need, stay."""
        check_integer("pages", pages, 1)
        credit = self._admission.credit
        needs = [credit(s) for s in self._sequences.values()]
        if self.limits.admission == "reserve":
            needs.append(sum(map(credit, self._active.values())))
        self._memory.pages.resize(max([pages, *needs]))
        self.limits = replace(self.limits, pages=self._memory.pages.size)

    def _check_in_flight(self, batch: Batch) -> None:
        if self._flights.get(batch.id) is not batch:
            raise TreadleError(f"batch {batch.id} is not in flight")

    def _end(self, s: Sequence, reason: Reason) -> None:
        if s.in_flight:
            s.ending = reason
        else:
            self._finish(s, reason)

    def _finish(self, s: Sequence, reason: Reason, *, state_is_sound: bool = True) -> None:
        del self._sequences[s.request_id]
        if self._active.pop(s.request_id, None):
            self._memory.release(s, state_is_sound=state_is_sound)
            self._admission.waiting.stop(s, waits=False)
        else:
            self._admission.waiting.drop(s)
            self._memory.drop_swap(s)
        self._counts.cached_tokens += s.cached_tokens or 0
        reply = s.tokens[s.prompt_length :]
        self._finished.append(Finished(s.request_id, reason, reply, s.cached_tokens or 0))
