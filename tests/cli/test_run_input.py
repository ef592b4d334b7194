"""`treadle run` with each kind of standard input. The steps wait on what the command says."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE

import pytest

from tests.support.commands import command_line, json_lines, treadle_command

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
# The command, with so little patience that every silence outlasts it. With the two limits
# equal, it says that it is waiting only where it would wait for ever.
HASTY = (
    "from treadle.cli import main, stdin; stdin.BRIEF_SECONDS = stdin.LONG_SECONDS = 0.05; main()"
)


@pytest.fixture
def arguments(tiny):
    return ["run", "-m", str(tiny.folder), "--json", "--max-new-tokens", "1"]


@pytest.fixture
def hasty(arguments):
    return [sys.executable, "-c", HASTY, *arguments, "Why?"]


def prompts(output):
    return [event["prompt"] for event in json_lines(output) if event["event"] == "generation"]


@contextmanager
def shell(script, **options):
    with subprocess.Popen(
        ["bash", "-c", script], stdout=PIPE, stderr=PIPE, text=True, process_group=0, **options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_piped_text_gives_the_answer(smol):
    question = ["What is the code?", "--temperature", 0]
    done = treadle_command("run", *question, input=b"The code for the door is 7421.\n")
    assert "7421" in done.stdout


def test_piped_text_goes_before_every_prompt_or_stands_alone(arguments):
    done = treadle_command(*arguments, "One?", "Two?", input="é\r\nb\r\n".encode("utf-16"))
    assert prompts(done.stdout) == ["é\nb\n\nOne?", "é\nb\n\nTwo?"]
    assert prompts(treadle_command(*arguments, input=b"Alone\n").stdout) == ["Alone"]


def test_a_file_is_read_unless_a_loop_is_reading_it(arguments, tmp_path):
    (tmp_path / "lines").write_text("one\ntwo\n")
    run = shlex.join(command_line(*arguments))
    script = f'{run} Why? < lines; while read line; do {run} "$line"; done < lines'
    with shell(script, cwd=tmp_path) as process:
        out, err = process.communicate(timeout=300)
    assert prompts(out) == ["one\ntwo\n\nWhy?", "one", "two"]
    assert err.count("standard input is passed over") == 2


@pytest.mark.parametrize(
    ("kind", "sent", "prompt"),
    [("pipe", b"", "Why?"), ("socket", b"", "Why?"), ("pipe", b"Notes\n", "Notes\n\nWhy?")],
)
def test_input_that_the_caller_leaves_open_does_not_hang_it(hasty, kind, sent, prompt):
    theirs, ours = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    os.write(ours, sent)
    done = subprocess.run(hasty, stdin=theirs, capture_output=True, text=True, timeout=300)
    os.close(theirs)
    os.close(ours)
    assert (done.returncode, prompts(done.stdout)) == (0, [prompt])
    assert "standard input is passed over" in done.stderr


@linux
@pytest.mark.parametrize("script", ["sleep 999 | {}", "tail -f /dev/null | ({}; true)"])
def test_nor_does_a_pipe_that_only_holds_it_open(hasty, script):
    with shell(script.format(shlex.join(hasty))) as process:
        assert prompts(process.stdout.readline() + process.stdout.readline()) == ["Why?"]


@linux
@pytest.mark.parametrize("wrapper", ["", "timeout 300"])
def test_a_slow_producer_is_waited_for(hasty, wrapper):
    producer = "(read; echo first; sleep 0.3; echo second)"
    with shell(f"{producer} | {wrapper} {shlex.join(hasty)}", stdin=PIPE) as process:
        assert "waiting for standard input" in process.stderr.readline()
        out, _ = process.communicate("go\n", timeout=300)
    assert prompts(out) == ["first\nsecond\n\nWhy?"]


def test_text_that_comes_after_the_wait_fails_the_command(hasty):
    # More output than a pipe holds, so that the command cannot end before the text is sent.
    command = [*hasty, "--n", "500"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as process:
        assert "passed over" in process.stderr.readline()
        _, err = process.communicate("late", timeout=300)
    assert (process.returncode, "too late to join the prompt" in err) == (1, True)


@pytest.mark.parametrize(("producer", "cause"), [("yes", "over 64 MiB"), ("printf '\\377'", "UTF")])
def test_input_that_is_no_prompt_is_refused(arguments, producer, cause):
    with shell(f"{producer} | {shlex.join(command_line(*arguments, 'Why?'))}") as process:
        out, err = process.communicate(timeout=300)
    assert (process.returncode, out, cause in err) == (1, "", True)
