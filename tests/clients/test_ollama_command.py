"""Ollama's own command line drives the server, on a store that Ollama made from a GGUF."""

import re

import pytest

import treadle
from tests.support.clients import Sandbox
from tests.support.commands import user
from tests.support.ollama_program import Ollama

pytestmark = pytest.mark.extended
NAME, SYSTEM, QUESTION = "loom:tiny", "Answer as a weaver.", "Who works at the loom?"


def table(done):
    """The other cells of each row, by its first."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in done.stdout.splitlines()[1:]]
    return {first: rest for first, *rest in rows}


def test_list_show_run_ps_and_stop(sandbox, folders, ollama_home, tmp_path):
    ollama = Ollama(ollama_home)
    gguf = treadle.convert(folders["story"], tmp_path / "story.gguf", "f16")
    original = Sandbox(ollama_home, ollama.url)
    with Sandbox(tmp_path, ollama.url).environment() as guarded:
        ollama.env = guarded | ollama.env
        with ollama:
            ollama.create(NAME, f"FROM {gguf}\nSYSTEM {SYSTEM}\nPARAMETER temperature 0")
            listed, shown = (
                table(original.run("ollama", "list")),
                original.run("ollama", "show", NAME),
            )
    with treadle.load(gguf, threads=1, kv_type="f32", kv_cache_mib=16) as model:
        reply = model.chat([{"role": "system", "content": SYSTEM}, user(QUESTION)], temperature=0)

    assert table(sandbox.run("ollama", "list"))[NAME][:2] == listed[NAME][:2]  # its id and size
    ours = sandbox.run("ollama", "show", NAME).stdout
    assert ours.replace("tools", "").split() == shown.stdout.split()  # Ollama reads no Jinja
    assert NAME not in table(sandbox.run("ollama", "ps"))

    done = sandbox.run("ollama", "run", NAME, QUESTION, "--verbose", "--keepalive", "3h")
    assert done.stdout.strip() == reply.text
    assert re.search(rf"prompt eval count: +{reply.prompt_tokens} ", done.stderr)
    digest, _, processor, context, until = table(sandbox.run("ollama", "ps"))[NAME]
    assert (digest, processor, context) == (listed[NAME][0], "100% CPU", "2048")
    assert until == "3 hours from now"

    sandbox.run("ollama", "stop", NAME)
    assert NAME not in table(sandbox.run("ollama", "ps"))
    assert "couldn't find model" in sandbox.run("ollama", "stop", "absent", status=1).stderr
