"""Other threads, such as a server's loop, run while a text is tokenised."""

import sys
import threading

import treadle


def test_a_text_of_a_few_pages_is_encoded_without_the_gil(tiny):
    tokenizer, text = treadle.load_tokenizer(tiny.folder), "The weaver sits at the loom. " * 500
    tokenizer.encode(text)
    begin, has_run = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: begin.wait() and has_run.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now a thread runs only when another lets go
    try:
        other.start()
        begin.set()
        assert any(tokenizer.encode(text) and has_run.is_set() for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
