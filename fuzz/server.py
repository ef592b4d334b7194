"""Fuzzes a server of its own with schemathesis, where there is no network but loopback.

unshare -rn sh -c 'ip link set lo up && python -m fuzz.server --minutes 5'    (Linux)

A finding is a 5xx, an error inside a stream, a hang, an answer that breaks the OpenAPI description,
or a connection to the address that requests offer as a URL.
"""

import argparse
import json
import resource
import select
import socket
import tempfile
import time
from collections import Counter

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.errors import FailureGroup
from schemathesis.specs.openapi import checks

from tests.support.commands import user
from tests.support.exchanges import HELLO, WEATHER, WEATHER_FUNCTION, WEATHER_TOOL
from tests.support.pictures import data_url, noise
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.server import PATIENCE, Server

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
]
# A stream's schema is that of each event's data, which schemathesis does not read that way.
JSON_CHECKS = [*CHECKS, checks.response_schema_conformance]
# A wholly random body is nearly always refused, so most are a few random fields on one of these.
SOUND = {
    "/v1/chat/completions": {
        "messages": [user([{"type": "image_url", "image_url": data_url(noise(32, 32))}])],
        "max_tokens": 8,
        "tools": [WEATHER_TOOL],
    },
    "/v1/completions": {"prompt": "Hello", "max_tokens": 8, "response_format": None},
    "/v1/responses": {
        "input": "Hello",
        "max_output_tokens": 8,
        "tools": [{"type": "function", **WEATHER_FUNCTION}],
    },
    "/v1/messages": {
        "messages": HELLO,
        "max_tokens": 8,
        "tools": [{"name": "weather", "input_schema": WEATHER}],
    },
    "/generate": {"prompt": "Hello", "max_tokens": 8},
}
STREAM_FAILURES = ('"server_error"', '"api_error"')
KEYWORDS = ["type", "properties", "required", "items", "enum", "const", "anyOf", "allOf", "$ref"]
KEYWORDS += ["$defs", "pattern", "format", "minimum", "maxLength", "minItems", "multipleOf"]
WORDS = ["object", "array", "string", "integer", "number", "null", "#", "date", "a*", "("]


def meanings(url):
    """Values, by field, that mean something where the description says only string or object."""
    leaves = st.sampled_from([*WORDS, url, None, True, -1, 0, 2, 0.5, 10**30]) | st.text(max_size=3)
    keys = st.sampled_from(KEYWORDS)
    values = st.recursive(leaves, lambda v: st.lists(v) | st.dictionaries(keys, v), max_leaves=6)
    schemas = st.dictionaries(keys, values, max_size=3)
    formats = schemas.map(
        lambda s: {"type": "json_schema", "schema": s, "json_schema": {"schema": s}}
    )
    urls = st.sampled_from([url, data_url(noise(40, 40)), data_url(noise(1, 300))])
    return {
        **dict.fromkeys(["parameters", "input_schema", "schema"], schemas),
        **dict.fromkeys(["response_format", "format"], formats),
        **dict.fromkeys(["url", "image_url", "model"], urls),
        **dict.fromkeys(["effort", "reasoning_effort"], st.sampled_from(["none", "low", "high"])),
        "name": st.just("weather"),
        "arguments": schemas.map(json.dumps),
        "logit_bias": st.dictionaries(st.integers(-1, 300).map(str), st.floats(-1e39, 1e39)),
        "chat_template_kwargs": st.dictionaries(
            st.sampled_from(["enable_thinking", "messages", "tools", "bos_token"]), values
        ),
    }


def with_meaning(draw, value, known):
    if isinstance(value, list):
        return [with_meaning(draw, each, known) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: draw(known[name])
        if name in known and draw(st.integers(0, 2)) == 2
        else with_meaning(draw, each, known)
        for name, each in value.items()
    }


@st.composite
def cases(draw, operation, known):
    """A generated case, and then bodies that are sound but for a few of its fields."""
    mode = draw(st.sampled_from([GenerationMode.POSITIVE] * 3 + [GenerationMode.NEGATIVE]))
    case = draw(operation.as_strategy(generation_mode=mode))
    sound, drawn = SOUND.get(operation.path.removesuffix("/count_tokens")), [case]
    for _ in range(6 if sound and isinstance(case.body, dict) and case.body else 0):
        names = draw(st.lists(st.sampled_from(sorted(case.body)), min_size=1, max_size=2))
        body = with_meaning(draw, sound | {name: case.body[name] for name in names}, known)
        if operation.path != "/generate" and draw(st.booleans()):
            body["stream"] = True
        drawn.append(operation.Case(body=body, media_type="application/json"))
    return drawn


def fuzz(server, url, minutes):
    """Gives the counts of each route's statuses, and an example of each finding."""
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    schema = schema.exclude(path="/api/pull")  # the one route that is meant to fetch
    operations, known = [each.ok() for each in schema.get_all_operations()], meanings(url)
    statuses, findings = {each.label: Counter() for each in operations}, {}

    def attempt_all(drawn):
        for case in drawn:
            attempt(case)

    def attempt(case):
        response = case.call(timeout=PATIENCE)  # a hang is raised
        statuses[case.operation.label][response.status_code] += 1
        try:
            is_json = "application/json" in response.headers["content-type"][0]
            case.validate_response(response, checks=JSON_CHECKS if is_json else CHECKS)
            assert not any(word in response.text for word in STREAM_FAILURES)
        except (FailureGroup, AssertionError):
            findings[case.operation.label, response.status_code, response.text[-200:]] = case.body

    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        for operation in operations:
            settings(
                max_examples=60 if operation.path in SOUND else 10,
                phases=[Phase.generate],
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            )(given(cases(operation, known))(attempt_all))()
    return statuses, findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    minutes = parser.parse_args().minutes
    if socket.if_nameindex() != [(1, "lo")]:
        parser.error("run it where loopback is the only network: see --help")
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as decoy:
        tiny_qwen3_5(folder, vision=True, max_position_embeddings=1024)
        url = f"http://127.0.0.1:{decoy.getsockname()[1]}"
        with Server("-m", folder, "--kv-cache-mib", 64, env={"HF_ENDPOINT": url}) as server:
            statuses, findings = fuzz(server, url, minutes)
            replies = server.metric("treadle_replies_total")
            for line in [*statuses.items(), *findings.items()]:
                print(ascii(line))
        if select.select([decoy], [], [], 0)[0]:
            raise SystemExit("The server fetched a URL.")
    ours, its = (
        sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    requests = sum(each.total() for each in statuses.values())
    print(f"{requests} requests, {replies:.0f} replies. CPU: {ours:.0f} s here, {its:.0f} s there.")
    if findings or not all(statuses[f"POST {route}"][200] for route in SOUND):
        raise SystemExit(f"{len(findings)} findings, or a route that never reached the engine.")


if __name__ == "__main__":
    main()
