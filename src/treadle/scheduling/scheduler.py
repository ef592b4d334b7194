"""Continuous batching, without phases.

A request has tokens that are known and tokens that are computed, and a step spends its budget
closing the gaps. A prompt is a large gap, a decode a small one, and a preempted request is one
whose computed tokens went back to what the cache still has.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.options import checks
from treadle.scheduling.admission import (
    Admission,
    FairPolicy,
    MakeWay,
    Restore,
    kept_for_prompts,
    prompt_shares,
)
from treadle.scheduling.batch import Batch, Finished, Kind, Reason, SwapIn, SwapOut
from treadle.scheduling.kv_cache import KVCacheManager
from treadle.scheduling.limits import Limits
from treadle.scheduling.prefix import PrefixMatch
from treadle.scheduling.sequence import Sequence

MIN_PREFILL_TOKENS = 16


@dataclass
class _Counts:
    """Totals since the scheduler was made."""

    steps: int = 0
    peak_active: int = 0
    largest_decode_batch: int = 0
    preemptions: int = 0
    swaps: int = 0
    cached_tokens: int = 0


class Scheduler:
    """Turns requests into batches for an executor. It is not thread-safe.

    Its options are the fields of `Limits`. docs/scheduling.md describes the executor's part.
    """

    def __init__(self, *, restore: Restore | None = None, **limits: Any) -> None:
        self.limits = Limits(**limits)
        self.kv_cache = KVCacheManager(self.limits)
        self._admission = Admission(self.limits, self.kv_cache, restore)
        self.waiting = self._admission.waiting
        self.running: dict[Hashable, Sequence] = {}  # those that hold pages, as they started
        self._fairness = FairPolicy(self._admission, self.running.values())
        self._counts = _Counts()
        self._sequences: dict[Hashable, Sequence] = {}
        self._flights: dict[int, Batch] = {}
        self._finished: list[Finished] = []
        self._awaited: list[Sequence] = []  # whose last token is a stand-in

    def __len__(self) -> int:
        """The requests that have not finished."""
        return len(self._sequences)

    def stats(self) -> dict[str, Any]:
        """Counts of requests, steps and pages. A page here is one of every layer."""
        kv_cache, page_cost = self.kv_cache, self.limits.page_cost
        return vars(self._counts) | {
            "active": len(self.running),
            "waiting": len(self.waiting),
            "admission_waits": self.waiting.waits,
            "free_pages": kv_cache.pages.free // page_cost,
            "cached_pages": kv_cache.pages.idle // page_cost,
            "peak_pages": -(-kv_cache.peak // page_cost),
            "free_state_slots": kv_cache.states.free,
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
        spans: Iterable[range] = (),
        group: Hashable = None,
    ) -> None:
        """Queues a request. With `max_new_tokens=0` it ends once its prompt is computed.

        Under the fair policy, requests with the same `group` have one share between them.
        No step ends within one of the `spans`, which are ranges of the prompt's tokens.
        """
        limits, tokens = self.limits, list(token_ids)
        keys = tokens if cache_keys is None else list(cache_keys)
        room = limits.pool_context  # a reply's last token is never computed, and needs none
        longest = min(limits.max_sequence_length or room + 1, room + 1)
        most = min(longest - (max_new_tokens != 0), room)
        logits_from = len(tokens) - 1 if logits_from is None else logits_from
        if request_id in self._sequences:
            raise InputError(f"there is already a request {request_id!r}")
        if not 0 < len(tokens) <= most:
            raise InputError(f"a prompt needs 1 to {most} tokens, not {len(tokens)}")
        if len(keys) != len(tokens) or not 0 <= logits_from < len(tokens):
            raise InputError(f"cache_keys or logits_from does not fit {len(tokens)} tokens")
        for span in (spans := tuple(spans)):
            if not 0 <= span.start < span.stop <= len(tokens):
                raise InputError(f"the span {span} does not fit {len(tokens)} tokens")
            limits.check_span(span)
        if max_new_tokens is not None:
            checks.integer("max_new_tokens", max_new_tokens, 0)
            longest = min(longest, len(tokens) + max_new_tokens)
        uses_cache = limits.prefix_cache if cache is None else cache
        name = None if limits.policy != "fair" else object() if group is None else group
        self._sequences[request_id] = Sequence(
            request_id=request_id,
            group=self.waiting.group(name),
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
            block_tables=((),) * len(limits.groups),
            first_pages=(0,) * len(limits.groups),
            checkpoints=set(checkpoints) if uses_cache and limits.state_slots else set(),
            spans=spans,
        )
        self.waiting.add(self._sequences[request_id])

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
        """The requests that have ended since the last call."""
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
        if batch := self._next_batch(prefill_tokens, drafts):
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
            s = self.running[row.request_id]
            gains.append((s, row, s.new_tokens(row, tokens.get(row.request_id))))
        del self._flights[batch.id]
        recurrent = self.limits.state_slots > 0
        for s, row, new in gains:
            was_decoding = s.decoding
            s.finish_row(row, new, recurrent)
            if s.ending:
                self._finish(s, s.ending)
            elif s.computed in s.checkpoints:
                self.kv_cache.snapshot(s)
            elif not was_decoding or s.computed >= s.publish_at:
                self.kv_cache.publish(s, with_tail=not was_decoding)

    def complete_ahead(self, batch: Batch, request_ids: list[Hashable]) -> None:
        """Records a step whose tokens are still being drawn, so that the next can be scheduled.

        Until `fill_in`, the token of `request_ids[i]` is `~i`, in the next batch's rows too.
        """
        self._check_in_flight(batch)
        drawing = {row.request_id: self.running[row.request_id] for row in batch.rows}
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
            s = self.running[row.request_id]
            self._finish(s, s.ending or "error", state_is_sound=False)
        del self._flights[batch.id]

    def clear_cache(self) -> None:
        """Forgets all that was computed, as after a change of weights. Requests start over."""
        if self._flights:
            raise TreadleError("the cache cannot be cleared while a batch is in flight")
        for s in self.waiting:
            self.kv_cache.drop_swap(s)
            s.start_over()
        for s in reversed(list(self.running.values())):
            self._requeue(s)
        for s in self._sequences.values():
            if len(s.tokens) == s.prompt_length:  # logits that were already given are outdated too
                s.logits_from = s.first_logits
        self.kv_cache.clear()

    def resize(self, pages: int) -> None:
        """Changes the pool's size. Pages that were ever used, or that requests may need, stay."""
        checks.integer("pages", pages, 1)
        credit = self._admission.credit
        needs = [credit(s) for s in self._sequences.values()]
        if self.limits.admission == "reserve":
            needs.append(sum(map(credit, self.running.values())))
        pages = max(pages, self._admission.pages_in(max([self.kv_cache.pages.allotted, *needs])))
        self.kv_cache.pages.capacity = pages * self.limits.page_cost
        self.limits = replace(self.limits, pages=pages)

    def _next_batch(
        self, prefill_tokens: int | None, drafts: Mapping[Any, list[int]] | None
    ) -> Batch | None:
        """Spends a step's tokens: who runs, how far, and who is preempted if the pool is full."""
        counts, moves = self._counts, self.kv_cache.moves
        may_admit = len(self.waiting.groups) < 2 or self._share_places()
        preemptions = counts.preemptions
        self._plan(prefill_tokens, may_admit=may_admit)
        while preemptions != counts.preemptions and not self._planned_tokens():
            preemptions = counts.preemptions  # they have made room, so plan again
            self._plan(prefill_tokens, may_admit=True)

        guesses = self._fit_drafts(drafts) if drafts else {}  # first, as it may renumber pages
        rows, decodes, prompt_tokens = [], 0, 0
        for s in self.running.values():
            if not s.planned:
                continue
            if s.decoding:
                decodes += 1
            else:
                prompt_tokens += s.planned
            rows.append(s.start_row(guesses.get(s) if guesses else None))
        if not rows and not any(isinstance(move, SwapIn | SwapOut) for move in moves):
            return None

        counts.steps += 1
        if self._fairness.debt or self._fairness.is_full:
            self._fairness.record_step(decodes + prompt_tokens)
        if len(self.running) > counts.peak_active:
            counts.peak_active = len(self.running)
        if decodes > counts.largest_decode_batch:
            counts.largest_decode_batch = decodes
        kind: Kind = "prefill" if not decodes else "mixed" if prompt_tokens else "decode"
        self.kv_cache.moves = []
        return Batch(tuple(rows), tuple(moves), counts.steps, kind, prompt_tokens)

    def _requeue(self, s: Sequence) -> None:
        """Frees a running request's pages, and puts it first among those of its group that wait."""
        s.reached, s.waiting_since = max(s.reached, s.computed), self._counts.steps
        self.kv_cache.release(self.running.pop(s.request_id))
        s.planned, s.decoding = 0, False
        self.waiting.stop(s, waits=True)

    def _preempt(self, s: Sequence) -> None:
        self._counts.preemptions += 1
        self._counts.swaps += self.kv_cache.try_swap_out(s)
        self._requeue(s)

    def _admit(self, s: Sequence, make_way: MakeWay | None = None) -> bool:
        if not self._admission.admit(s, self.running.values(), make_way):
            return False
        self.running[s.request_id] = s
        self._fairness.record_start(s, self._counts.steps)
        return True

    def _share_places(self) -> bool:
        """Starts what would otherwise wait on other groups. False if the first must still wait."""
        waiting, fair, budget = self.waiting, self._fairness, self.limits.max_batch_tokens
        if self.limits.batching == "static":
            return True
        make_way = self._make_way if self.limits.admission == "preempt" else None
        is_refused = False
        while waiting and not is_refused and fair.may_try_first(budget, self._counts.steps):
            is_refused = not self._admit(waiting.first, make_way)
        for s in waiting.latest[:] if make_way else ():  # or a long queue would shut everyone out
            may_try = fair.can_favour and fair.may_be_guest(
                s, self.kv_cache.match(s).length, budget
            )
            if may_try and self._admit(s, partial(self._make_way, is_guest=True)):
                s.is_charged |= is_refused
                fair.record_guest(s, self._counts.steps)
        while make_way and waiting.newcomers and (fair.can_favour or not is_refused):
            s = next(iter(waiting.newcomers))
            if s is waiting.first or not (fair.may_prefill(s, budget) and self._admit(s, make_way)):
                break
            s.is_charged |= is_refused  # it took room that an older request was waiting for
        return not is_refused

    def _make_way(
        self, s: Sequence, match: PrefixMatch, lack: int, *, is_guest: bool = False
    ) -> bool:
        leaving = self._fairness.making_way(s, match, lack, self._counts.steps, is_guest=is_guest)
        for other in leaving:
            self._preempt(other)
        return bool(leaving)

    def _planned_tokens(self) -> int:
        return sum(s.planned for s in self.running.values())

    def _plan(self, prefill_tokens: int | None, *, may_admit: bool) -> None:
        """Sets `planned` of the requests that will run, and gives them the pages for it."""
        decodes: list[Sequence] = []
        prompts: list[Sequence] = []
        for s in self.running.values():
            if not (s.in_flight or s.is_held):
                (decodes if s.decoding else prompts).append(s)
        budget = self.limits.max_batch_tokens
        if not prompts and len(self.running) == len(self._sequences):  # and nobody waits
            self._plan_each(decodes, budget)
            return
        preemptions = self._counts.preemptions
        budget -= self._plan_span(prompts)
        if self.limits.policy == "prefill_first":
            if self._plan_prompts(prompts, budget, may_admit=True) == budget:
                self._plan_each(decodes, budget)
        else:
            kept = kept_for_prompts(prompts, budget) if len(self.waiting.groups) > 1 else 0
            if len(decodes) > budget - kept:  # some must sit out, but never the oldest
                oldest = min(decodes, key=lambda s: s.ticket)
                decodes.sort(key=lambda s: 0 if s is oldest else s.group.active)
            budget = self._plan_each(decodes, budget - kept) + kept
            if decodes and prefill_tokens is not None:
                budget = min(budget, max(prefill_tokens, MIN_PREFILL_TOKENS))
            may_admit &= preemptions == self._counts.preemptions
            self._plan_prompts(prompts, budget, may_admit=may_admit)
        if prompts and not self._planned_tokens():  # all were admitted just now, each at a span
            self._plan_span(prompts)

    def _plan_span(self, prompts: list[Sequence]) -> int:
        """Plans the oldest prompt whose next tokens are a span, and takes it off the list.

        A span cannot be cut to fit a share of the step, so it goes first. Gives its tokens.
        """
        for s in prompts:
            if s.spans and s.request_id in self.running and (span := s.span_around(s.computed + 1)):
                prompts.remove(s)
                size = span.stop - s.computed
                return size - self._plan_each([s], size)
        return 0

    def _plan_prompts(self, prompts: list[Sequence], budget: int, *, may_admit: bool) -> int:
        """Admits requests while the budget lasts, plans the prompts, and gives what is left."""
        wanted = sum(s.uncomputed for s in prompts)
        while (
            may_admit and wanted < budget and self.waiting and self._admit(s := self.waiting.first)
        ):
            prompts.append(s)
            wanted += s.uncomputed
        if wanted <= budget or all(s.group is prompts[0].group for s in prompts):
            return self._plan_each(prompts, budget)
        shares = prompt_shares([s for s in prompts if s.request_id in self.running], budget)
        return budget - sum(share - self._plan_each([s], share) for s, share in shares.items())

    def _plan_each(self, sequences: list[Sequence], budget: int) -> int:
        """Plans those of the requests that still run, in order. Gives the rest of the budget."""
        running, page_size = self.running, self.limits.page_size
        for s in sequences:
            end = len(s.tokens)
            if end > s.computed + budget:  # `min` is a call, and this runs for every request
                end = s.computed + budget
            if s.checkpoints:
                end = s.next_stop(end)
            if s.spans:
                end = s.before_span(end)
            if s.request_id not in running:  # preempted since it was listed
                continue
            if end > len(s.block_tables[0]) * page_size:
                end = self._allocate(s, end)
                if end and s.spans:  # a short pool may have cut the step
                    end = s.before_span(end)
            if end:
                s.planned = end - s.computed
                budget -= s.planned
        return budget

    def _allocate(self, s: Sequence, length: int) -> int:
        """Gives a request the pages for a length, preempting others or itself if the pool is full.

        The result is the length that it may compute to, or 0 if it must sit this step out.
        """
        while length > (reach := self.kv_cache.reach(s)):
            if len(self.running) == 1 or self._may_stop_at(s, reach):
                length = reach
                break
            other = self._fairness.to_preempt(self._counts.steps)
            if other.in_flight:
                return 0
            self._preempt(other)
            if other is s:
                return 0
        self.kv_cache.grow(s, length)
        return length

    def _may_stop_at(self, s: Sequence, reach: int) -> bool:
        """Whether a prompt should take a shorter step, or none, rather than preempt a request.

        Most of what a prompt's step takes in the windowed groups is free again after it.
        """
        if s.decoding or len(self.limits.groups) == 1:
            return False
        return s.before_span(reach) > s.computed or any(
            other.planned and not other.decoding for other in self.running.values()
        )

    def _fit_drafts(self, drafts: Mapping[Any, list[int]]) -> dict[Sequence, list[int]]:
        """As much of each draft as the step and the free pages hold: none is worth a preemption."""
        spare, fitted = self.limits.max_batch_tokens - self._planned_tokens(), {}
        for s in self.running.values():
            if s.decoding and 0 < s.planned == s.uncomputed and s.request_id in drafts:
                end = len(s.tokens)
                most = min(spare, self.kv_cache.reach(s) - end, s.max_length - end - 1)
                guesses = fitted[s] = drafts[s.request_id][:most]
                self.kv_cache.grow(s, end + len(guesses))
                spare -= len(guesses)
        return fitted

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
        if self.running.pop(s.request_id, None):
            self.kv_cache.release(s, state_is_sound=state_is_sound)
            self.waiting.stop(s, waits=False)
        else:
            self.waiting.drop(s)
            self.kv_cache.drop_swap(s)
        self._counts.cached_tokens += s.cached_tokens or 0
        reply = s.tokens[s.prompt_length :]
        self._finished.append(Finished(s.request_id, reason, reply, s.cached_tokens or 0))
