"""Drives `treadle.Scheduler` with a toy model, whose next token is the sum of its history."""

import treadle
from treadle.scheduling import CopyPage

PAGE_SIZE, PAGES = 4, 12
scheduler = treadle.Scheduler(
    pages=PAGES, page_size=PAGE_SIZE, max_batch_tokens=8, prefix_cache=True
)
pool = [[0] * PAGE_SIZE for _ in range(PAGES)]  # a real executor keeps keys and values here


def execute(batch):
    for move in batch.moves:
        assert isinstance(move, CopyPage)  # the others come only with states or swapping
        pool[move.target][: move.tokens] = pool[move.source][: move.tokens]
    next_tokens = {}
    for row in batch.rows:
        for position, token in enumerate(row.tokens, row.start):
            pool[row.block_table[position // PAGE_SIZE]][position % PAGE_SIZE] = token
        if row.logit_count:
            history = [token for page in row.block_table for token in pool[page]]
            next_tokens[row.request_id] = sum(history[: row.context_length]) % 100
    return next_tokens


scheduler.submit("long", range(10), max_new_tokens=4)
scheduler.submit("same start", [*range(9), 50], max_new_tokens=4)
scheduler.submit("short", [7], max_new_tokens=3)
while batch := scheduler.schedule():
    print(f"batch {batch.id}: {batch.kind}, contexts {batch.context_lengths().tolist()}")
    scheduler.complete_batch(batch, execute(batch))
    for done in scheduler.pop_finished():
        print(f"  {done.request_id}: {done.token_ids}, {done.cached_tokens} cached")
