import io
import json
import os
import pty
import select
import shutil
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

import treadle
from tests.support.commands import command_line, treadle_command, user
from tests.support.server import wait_for
from treadle.cli.dispatch import dispatch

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


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """The folder of saved chats and typed history. The user's own stores stay out of sight."""
    for name in ("HOME", "XDG_DATA_HOME", "HF_HUB_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return tmp_path / "home/treadle"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    from tests.support.tiny import tiny_llama

    tiny_llama(folder := tmp_path_factory.mktemp("other"), seed=1)
    return folder


@pytest.fixture
def talk(tiny, monkeypatch, capsys):
    """Runs a chat in this process, on lines of input. Gives what it printed."""

    def run(*lines, flags=("-m", tiny.folder, *FLAGS), status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(map(str, lines))))
        capsys.readouterr()
        assert dispatch(["chat", "--threads", "1", *map(str, flags)]) == status
        return capsys.readouterr()

    return run


def replies(*turns):
    """The messages of a conversation, and its output, given each question and who answers it."""
    messages, output = [], ""
    for model, text in turns:
        messages.append(user(text) if model else {"role": "system", "content": text})
        if model:
            reply = model.chat(messages, **OPTIONS).text
            messages.append({"role": "assistant", "content": reply})
            output += reply + "\n"
    return messages, output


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
        assert terminal.until(b'"\r') == rb'"__def_f():\n\treturn_1\n\n____pass'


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


def test_a_switch_keeps_the_conversation_and_drops_the_first_models_flags(talk, tiny, model, other):
    with treadle.load(other, threads=1) as second:
        _, expected = replies((model, "one"), (second, "two"), (model, "three"))
    lines = "one", f"/load {other}", "two", f"/model {tiny.folder}", "three"
    assert talk(*lines).out == expected
    flags = "-m", tiny.folder, "--chat-template", "llama-3"
    assert "<|im_start|>" in talk(f"/load {other}", "/show template", flags=flags).err


def test_a_failed_switch_keeps_the_model_and_the_conversation(talk, model, other, tmp_path):
    mute = shutil.copytree(other, tmp_path / "mute")  # which loads, and only then is found wanting
    (mute / "tokenizer_config.json").write_text("{}")
    lines = f"/load {tmp_path}/none", f"/load {mute}", "/set parameter num_ctx 99999"
    done = talk("one", *lines, "two")
    assert done.out == replies((model, "one"), (model, "two"))[1]
    assert done.err.count("the model is still") == 2
    assert "no chat template" in done.err


def test_the_system_message_is_replaced_and_outlasts_clear(talk, model):
    lines = "/set system Loud", '/set system """Hush,', ' now"""', "one", "/clear", "two"
    done = talk(*lines, "/show system", '/system ""', "/clear", "two", "/bye", "unread")
    system = None, "Hush,\n now"
    turns = (system, (model, "one")), (system, (model, "two")), ((model, "two"),)
    assert done.out == "".join(replies(*each)[1] for each in turns)
    assert "\nHush,\n now\n" in done.err


def test_a_saved_chat_reopens_with_its_model_and_options(talk, tiny, model, other, data):
    lines = "/system Hush", "/set parameter num_predict 6", "/set parameter temperature 0", "one"
    talk(*lines, "/save me/a:b", flags=("-m", tiny.folder, "--ignore-eos"))
    messages, output = replies((None, "Hush"), (model, "one"), (model, "two"))
    [path] = (data / "chats").iterdir()
    assert path.stat().st_mode & 0o077 == 0
    assert json.loads(path.read_text()) == {
        "version": 1,
        "model": str(tiny.folder),
        "messages": messages[:3],
        "options": {"max_new_tokens": 6, "temperature": 0},
    }
    last = messages[-1]["content"] + "\n"
    assert output.endswith(last)
    done = talk("/list", "/load me/a:b", "two", flags=("-m", other, "--ignore-eos"))
    assert done.out == last
    assert "Saved conversations: me/a:b" in done.err
    assert talk("two", "/save", flags=("--resume", "me/a:b", "--ignore-eos")).out == last
    assert json.loads(path.read_text())["messages"] == messages


def test_saving_replaces_another_file_only_when_asked_twice(talk, tmp_path):
    (path := tmp_path / "notes.json").write_text("mine")
    assert "exists already" in talk(f"/save {path}", "/save").err
    assert path.read_text() == "mine"
    talk("one", f"/save {path}", f"/save {path}")
    assert json.loads(path.read_text())["messages"][0] == user("one")


@pytest.mark.parametrize("between", ["one", "/clear"])
def test_a_declined_save_is_no_consent_to_a_later_one(talk, tmp_path, between):
    (path := tmp_path / "notes.json").write_text("mine")
    assert talk(f"/save {path}", between, f"/save {path}").err.count("exists already") == 2
    assert path.read_text() == "mine"


def test_saving_keeps_what_another_chat_saved_meanwhile(tiny, tmp_path):
    path, theirs = tmp_path / "saved.json", json.dumps({"messages": [user("theirs")]})
    with chat_on_terminal(tiny) as terminal:
        terminal.type(f"/save {path}\r".encode())
        terminal.until(b"Saved as")
        path.write_text(theirs)
        terminal.type(b"/save\r")
        terminal.until(b"changed from elsewhere")
        assert path.read_text() == theirs
        terminal.type(b"/save\r")
        terminal.until(b"Saved as")
    assert json.loads(path.read_text())["messages"] == []


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("{", "not valid JSON"),
        ('{"version": 2, "messages": []}', "its version is 2"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "messages[0].role"),
        ('{"messages": [], "options": {"temperature": -1}}', "temperature"),
        ('{"messages": [], "model": "/gone"}', "keeps the present model"),
    ],
)
def test_a_file_that_cannot_be_opened_changes_nothing(talk, model, tmp_path, saved, cause):
    (path := tmp_path / "saved.json").write_text(saved)
    done = talk("one", f"/load {path}", "two")
    assert cause in done.err
    assert done.out == replies((model, "one"), (model, "two"))[1]


def test_a_chat_whose_model_is_gone_opens_with_the_present_one(talk, model, tmp_path):
    messages, _ = replies((model, "one"), (model, "two"))
    path = tmp_path / "saved.json"
    path.write_text(json.dumps({"model": "/gone", "messages": messages[:2]}), "utf-8-sig")
    assert talk(f"/open {path}", "two").out == messages[-1]["content"] + "\n"


def test_no_mistaken_command_reaches_the_model_and_quotes_make_text(talk, model):
    wrong = (
        "/set parameter prompt a",
        "/lod x",
        "/etc is what?",
        "/set sytem a",
        "/set parameter top_k many",
        "/Show all",
    )
    done = talk(*wrong, '"""/etc is what?"""', "// a comment", '"""', "/exit", "", 'b"""', '"""c')
    texts = "/etc is what?", "// a comment", "/exit\n\nb"
    assert done.out == replies(*((model, text) for text in texts))[1]
    for notice in (
        "Did you mean /load?",
        "/set sytem a is not",
        "top_k must",
        "before the closing",
    ):
        assert notice in done.err


def test_a_full_context_drops_the_oldest_turns_but_saves_them(talk, tiny, model, tmp_path):
    path, texts = tmp_path / "all.json", [letter * 12 for letter in "xyz"]
    flags = "-m", tiny.folder, *FLAGS, "--context", 64, "--system", "Hush"
    lines = f"/save {path}", "/set parameter num_ctx 256", "w"
    done = talk(*texts, *lines, flags=flags)
    alone = "".join(replies((None, "Hush"), (model, text))[1] for text in texts)
    saved = json.loads(path.read_text())["messages"]
    assert [message["content"] for message in saved[1::2]] == texts
    assert done.out == alone + model.chat([*saved, user("w")], **OPTIONS).text + "\n"
    assert done.err.count("no longer sees the oldest") == 1


def test_ollamas_switches_become_options(talk):
    lines = "/set nothink", "/set format json", "/set parameter repeat_penalty 1.5"
    done = talk(
        *lines, '/set parameter stop "a b" c', "/show parameters", "/set verbose", "a", "/show"
    )
    chosen = json.loads(done.err.partition("This chat's: ")[2].splitlines()[0])
    assert chosen.items() >= {"reasoning_effort": "none", "repetition_penalty": 1.5}.items()
    assert (chosen["stop"], chosen["response_format"]) == (["a b", "c"], {"type": "json_object"})
    assert done.out.startswith("{")
    assert "tokens/s" in done.err
    assert "2 messages take" in done.err


def test_what_was_typed_comes_back_in_the_next_run(tiny, data):
    with chat_on_terminal(tiny, "--chat-template", SHOW_MESSAGE) as terminal:
        for keys, shown in (b'"""one\r', b"... "), (b'two"""\r', b"> "):
            terminal.type(keys)
            terminal.until(shown)
        for keys in b"/set nohistory\r", b"secret\r":
            terminal.type(keys)
            terminal.until(b"> ")
    assert (data / "history.json").stat().st_mode & 0o077 == 0
    assert "secret" not in (data / "history.json").read_text()
    with chat_on_terminal(tiny, "--chat-template", SHOW_MESSAGE) as terminal:
        terminal.type(b"\x1b[A\x1b[A\r")
        terminal.until(b'got "one\\ntwo"')


def test_ollamas_wish_for_no_history_holds(tiny, data, monkeypatch):
    monkeypatch.setenv("OLLAMA_NOHISTORY", "1")
    with chat_on_terminal(tiny) as terminal:
        terminal.type(b"/set system secret\r")
        terminal.until(b"Set the system message")
    assert not (data / "history.json").exists()
