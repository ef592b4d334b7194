import os
import pty
import select
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

import treadle
from tests.support.commands import command_line, treadle_command, user
from tests.support.server import wait_for

FLAGS = ["--temperature", 0, "--max-new-tokens", 6, "--ignore-eos"]
OPTIONS = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
CODE = "  def f():\n\treturn 1\n\n    pass"
# The template's error shows the very text that the model was to be given.
SHOW_MESSAGE = (
    "{% if messages[-1].content != 'Hello' %}"
    "{{ raise_exception('got ' ~ messages[-1].content | replace(' ', '_') | tojson) }}{% endif %}Hi"
)


@pytest.fixture(scope="module")
def model(tiny):
    return treadle.load(tiny.folder)


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process, self.unread = descriptor, process, b""

    def type(self, keys):
        os.write(self.descriptor, keys)

    def until(self, text):
        while text not in self.unread:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread
            self.unread += os.read(self.descriptor, 4096)
        before, _, self.unread = self.unread.partition(text)
        assert b"Traceback" not in before
        return before


@contextmanager
def chat_on_terminal(tiny, *flags, stdout=None):
    ours, theirs = pty.openpty()
    line = command_line("chat", "-m", tiny.folder, *FLAGS, *flags)
    env = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull}
    streams = {"stdin": theirs, "stdout": stdout or theirs, "stderr": theirs}
    with subprocess.Popen(line, env=env, **streams) as process:
        os.close(theirs)
        try:
            terminal = Terminal(ours, process)
            terminal.until(b"> ")
            yield terminal
        finally:
            process.kill()
            os.close(ours)


def test_it_keeps_its_history_until_reset_and_survives_a_long_message(tiny, model):
    typed = "one\n\n" + "x" * 600 + "\ntwo\n/reset\none\n/exit\nunread\n"
    done = treadle_command(
        "chat", "-m", tiny.folder, *FLAGS, "--system", "Hush", input=typed.encode()
    )
    history = [{"role": "system", "content": "Hush"}, user("one")]
    first = model.chat(history, **OPTIONS).text
    history += [{"role": "assistant", "content": first}, user("two")]
    assert done.stdout == f"{first}\n{model.chat(history, **OPTIONS).text}\n{first}\n"
    assert "the context is 512" in done.stderr
    assert "its limit of 6 tokens" in done.stderr


def test_commands_and_undecodable_lines_never_reach_the_model(tiny, model):
    typed = b"/help\n/rest\ncaf\xe9\n/usr/bin is what?\n/quit\nunread\n"
    env = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    done = treadle_command("chat", "-m", tiny.folder, *FLAGS, input=typed, env=env)
    assert done.stdout == model.chat([user("/usr/bin is what?")], **OPTIONS).text + "\n"
    for notice in ("\nCtrl-C cuts", "/rest is not a command", "not valid utf-8"):
        assert notice in done.stderr


def test_a_full_context_is_reported(tiny):
    done = treadle_command("chat", "-m", tiny.folder, "--ignore-eos", "--context", 64, input=b"hi")
    assert "the context of 64 tokens is full" in done.stderr


@pytest.mark.parametrize("marks", ["{}", "\x1b[200~{}\x1b[201~"])
def test_a_paste_is_one_message_with_its_indentation(tiny, marks):
    with chat_on_terminal(tiny, "--chat-template", SHOW_MESSAGE) as terminal:
        terminal.type(marks.format(CODE.replace("\n", "\r")).encode() + b"\r")
        terminal.until(b"got ")
        assert terminal.until(b'"; /reset') == rb'"__def_f():\n\treturn_1\n\n____pass'


def test_keys_at_the_prompt_with_the_output_redirected(tiny, model, tmp_path):
    with (tmp_path / "log").open("wb") as log, chat_on_terminal(tiny, stdout=log) as terminal:
        terminal.type(b"half")
        terminal.until(b"half")
        # Python's line editor sees a signal only while it waits for a key.
        wait_for(lambda: psutil.Process(terminal.process.pid).status() == psutil.STATUS_SLEEPING)
        terminal.process.send_signal(signal.SIGINT)
        terminal.until(b"> ")
        terminal.type(b"one\r")
        terminal.until(b"> ")
        terminal.type(b"\x04")
        terminal.until(b"\n")
        assert terminal.process.wait(60) == 0
    reply = model.chat([user("one")], **OPTIONS).text
    assert (tmp_path / "log").read_bytes().decode() == reply + "\n"
