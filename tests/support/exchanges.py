"""Requests and checks that the tests of several protocols share."""

import json

from tests.support.commands import user

HELLO = [user("Hello there")]
# Random weights must finish a call, so every value is one of a few.
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "enum": [1, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER_FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": WEATHER}
WEATHER_TOOL = {"type": "function", "function": WEATHER_FUNCTION}


def events(response):
    """The data of a stream's events."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def lines(response):
    """The objects of one of Ollama's streams."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]


def refusal(response, status=400):
    """The message of an error, which must have its protocol's shape."""
    assert response.status_code == status, response.text
    body = response.json()
    if response.url.path.startswith("/api/"):
        assert {name: type(value) for name, value in body.items()} == {"error": str}
        return body["error"]
    if response.url.path.startswith("/v1/messages"):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert set(body["error"]) == {"message", "type", "param", "code"}
    return body["error"]["message"]


def valid(parsed):
    """The clients build their objects without checking them, so this does."""
    type(parsed).model_validate(parsed.to_dict(warnings=False))
    return parsed
