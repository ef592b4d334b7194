import json
from types import SimpleNamespace

import pytest

import treadle
from tests.support.clients import CLIENTS, Sandbox
from tests.support.commands import user
from tests.support.encoders import tiny_encoder
from tests.support.server import Server
from tests.support.storyteller import storyteller

OPTIONS = {"threads": 1, "kv_type": "f32", "kv_cache_mib": 16}


@pytest.fixture(scope="session")
def folders(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("clients")
    story, encoder = storyteller(root / "story"), tiny_encoder(root / "encoder").folder
    # lm-eval names no model when it tokenises, and so gets the first.
    return {"random": tiny.folder, "story": story, "encoder": encoder}


@pytest.fixture(scope="session")
def ollama_home(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama")


@pytest.fixture(scope="session")
def server(folders, ollama_home, private_cache):
    """It has the three folders, and whatever comes to be in Ollama's store."""
    env = {"HOME": str(ollama_home), "OLLAMA_MODELS": str(ollama_home / "models")}
    env |= {"HF_HUB_CACHE": str(ollama_home / "hub"), "HF_HUB_OFFLINE": "1"}
    models = [each for name, folder in folders.items() for each in ("-m", folder, "--name", name)]
    flags = "--on-demand", "--kv-type", "f32", "--kv-cache-mib", 16
    with Server(*models, *flags, env=env) as running:
        yield running


@pytest.fixture
def sandbox(server, tmp_path):
    return Sandbox(tmp_path, server.url)


def tool(name, description, parameters, strict=False):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}


def fields(**properties):
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


@pytest.fixture(scope="session")
def expected(folders):
    """What the Python API gives for the scenario that every client follows."""
    given = SimpleNamespace(**json.loads((CLIENTS / "programs/scenario.json").read_text("utf-8")))
    messages = [{"role": "system", "content": given.system}, user(given.question)]
    trip = fields(start={"enum": given.cities}, end={"enum": given.cities})

    def with_tool(strict):
        tools = [tool("weather", given.description, fields(city={"type": "string"}), strict)]
        asking = model.chat(messages, tools)
        [call] = asking.tool_calls
        arguments = json.loads(call["function"]["arguments"])
        forecast = f"{given.forecast} in {arguments['city']}"
        turns = [
            {"role": "assistant", "content": asking.text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": forecast},
        ]
        calls = {name: ["weather", arguments] for name in ("call", "streamed_call")}
        return calls | {"after_call": model.chat([*messages, *turns], tools).text}

    with treadle.load(folders["story"], **OPTIONS) as model:
        reply, loose, strict = model.chat(messages), with_tool(False), with_tool(True)
        shape = {"type": "json_schema", "json_schema": {"schema": trip}}
        structured = model.chat(messages, response_format=shape)
        forced = {"type": "function", "function": {"name": "Trip"}}
        [extraction] = model.chat(
            messages, [tool("Trip", "A journey.", trip)], tool_choice=forced
        ).tool_calls
    with treadle.load(folders["encoder"], **OPTIONS) as model:
        embeddings = model.embed(given.texts)
    assert reply.text != loose["after_call"]  # so the words depend on the prompt
    return {
        "chat": reply.text,
        "usage": [reply.prompt_tokens, len(reply.token_ids)],
        "stream": reply.text,
        **loose,
        "strict": strict,
        "structured": json.loads(structured.text),
        "embeddings": pytest.approx(embeddings, abs=1e-6),
        "extracted": json.loads(extraction["function"]["arguments"]),
    }
