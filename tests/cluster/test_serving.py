import re
import signal
import socket

import httpx
import pytest

import treadle
from tests.support.cluster import LOOPBACK, assert_all_end, hosts_of, workers_of
from tests.support.commands import treadle_command, user
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.extended
openai = pytest.importorskip("openai")

CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"n": 128, "max_tokens": 450, "ignore_eos": True}  # with one active reply at a time


@pytest.fixture(scope="module")
def server(tiny, cluster):
    flags = ["--max-active", 1, "--max-body-mib", 0.1, "--allow-origin", "https://app.example"]
    on_ray = ["--ray", cluster.address, "--replicas", 2]
    with Server("-m", tiny.folder, *flags, *on_ray, key="secret", env=cluster.env) as running:
        yield running


def chat(server, *messages, **fields):
    return server.http.post(CHAT, json={"messages": list(messages), **GREEDY, **fields})


def is_idle(server):
    return not any(server.metric(f"treadle_requests_{state}") for state in ("running", "waiting"))


def test_the_openai_client_streams_from_two_replicas(server, tiny):
    replicas = set()
    with treadle.load(tiny.folder, threads=1) as model:
        for text in ("One", "Two"):
            stream = server.openai.chat.completions.create(
                model="any", messages=[user(text)], stream=True, **GREEDY
            )
            replicas.add(stream.response.headers["x-replica"])
            streamed = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
            assert streamed == model.chat([user(text)], temperature=0, max_new_tokens=8).text
    assert replicas == {"0", "1"}
    for replica in replicas:
        assert server.metric("treadle_generated_tokens_total", replica=replica) > 0
        server.logged(f"replica {replica}: POST {CHAT} 200")


def test_nothing_listens_beyond_loopback(server, cluster):
    """Ray Serve opens a port on every interface in each replica, which the replica must close."""
    assert len(workers_of(cluster.process, "ServeReplica")) == 2
    assert "127.0.0.1" in hosts_of(cluster.process) <= LOOPBACK


def test_a_common_prefix_finds_its_cache(server):
    systems = [{"role": "system", "content": f"Speak of {topic} alone. " * 3} for topic in "ab"]
    homes = [chat(server, system, user("?")).headers["x-replica"] for system in systems]
    assert sorted(homes) == ["0", "1"]
    for index in (1, 1, 0, 0):
        reply = chat(server, systems[index], user("And now?"))
        assert reply.headers["x-replica"] == homes[index]
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32


def test_a_conversation_stays_with_its_replica(server):
    made = [server.http.post("/v1/conversations", json={}) for _ in range(2)]
    assert {each.headers["x-replica"] for each in made} == {"0", "1"}
    for each in made:
        name = each.json()["id"]
        turns = [chat(server, user("Hi"), conversation=named) for named in (name, {"id": name})]
        assert [turn.headers["x-replica"] for turn in turns] == [each.headers["x-replica"]] * 2
        first, second = (turn.json()["usage"]["prompt_tokens"] for turn in turns)
        assert second > first
        assert server.http.delete(f"/v1/conversations/{name}").status_code == 200
        assert chat(server, user("Hi"), conversation=name).status_code == 404


def test_a_stored_response_is_found_on_its_replica(server):
    def respond(given, **fields):
        body = {"input": given, "max_output_tokens": 8, "temperature": 0, **fields}
        return server.http.post("/v1/responses", json=body)

    made = [respond(text) for text in ("Alpha", "Beta")]
    assert {each.headers["x-replica"] for each in made} == {"0", "1"}
    for each in made:
        name, [item] = each.json()["id"], each.json()["output"]
        reference = {"type": "item_reference", "id": item["id"]}
        for answer in (
            server.http.get(f"/v1/responses/{name}"),
            *(respond(f"{n} {name}", previous_response_id=name) for n in range(2)),
            *(respond([user(f"{n} {name}"), reference, user("?")]) for n in range(2)),
        ):
            assert answer.status_code == 200
            assert answer.headers["x-replica"] == each.headers["x-replica"]
    assert respond("Hi", previous_response_id="resp_0").status_code == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_request(server, stream):
    before = server.metric("treadle_replies_total", finish_reason="length")
    request = server.http.build_request(
        "POST", CHAT, json={"messages": [user("Go")], "stream": stream, **ENDLESS}
    )
    head = b"".join(b"%s: %s\r\n" % pair for pair in request.headers.raw)
    with socket.create_connection((request.url.host, request.url.port)) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\n".encode() + head + b"\r\n" + request.content)
        wait_for(lambda: not is_idle(server))
    server.logged(f"{200 if stream else 499} .*finish=cancelled")
    wait_for(lambda: is_idle(server))
    assert server.metric("treadle_replies_total", finish_reason="length") < before + ENDLESS["n"]


def test_the_guards_and_limits_hold(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=180) as stranger:
        assert stranger.get("/health").json() == {"status": "ok", "replicas": 2, "ready": 2}
        assert stranger.get("/metrics").status_code == 401
        assert stranger.post("/admin/reload").status_code == 401
        assert stranger.post(CHAT, json={"messages": [user("Hi")]}).status_code == 401
        asking = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
        assert stranger.options(CHAT, headers=asking).status_code == 200
    assert server.metric("treadle_http_requests_total", status="401") == 3
    for path in ("/health", "/metrics", "/v1/models"):
        assert server.http.get(path, headers={"Host": "other.example"}).status_code == 403
        assert server.http.get(path, headers={"Origin": "https://other.example"}).status_code == 403
        allowed = server.http.get(path, headers={"Origin": "https://app.example"})
        assert allowed.headers["access-control-allow-origin"] == "https://app.example"
    for content in (b" " * 200_000, iter([b" " * 50_000] * 4)):
        assert server.http.post(CHAT, content=content).status_code == 413
    for content in (b"{", b"[]", b"\xff", b"[" * 5000):
        assert server.http.post(CHAT, content=content).status_code == 400


def test_a_deep_check_and_a_reload_reach_every_replica(server, tiny):
    assert server.http.get("/health?deep=1").json()["ready"] == 2
    assert server.http.post("/admin/reload").json()["id"] == tiny.folder.name
    assert [server.metric("treadle_model_version", replica=each) for each in "01"] == [2, 2]


def test_a_dead_replica_ends_its_streams_and_is_replaced(server, cluster):
    stream = server.openai.chat.completions.create(
        model="any", messages=[user("Go")], stream=True, extra_body=ENDLESS
    )
    home = stream.response.headers["x-replica"]
    with stream:
        titles = {each.cmdline()[0]: each for each in workers_of(cluster.process, "")}
        victims = [each for title, each in titles.items() if f"-{home}:Replica" in title]
        assert len(victims) == 1, list(titles)
        victims[0].kill()
        with pytest.raises(openai.APIError, match=f"replica {home} died"):
            list(stream)
    assert chat(server, user("Go")).status_code == 200
    assert server.http.get("/health").status_code == 200
    server.logged(f"replica {home} is back")
    assert server.metric("treadle_replica_up") == 2
    assert hosts_of(cluster.process) <= LOOPBACK


def test_sigterm_lets_streams_finish_and_takes_the_replicas_away(server, cluster):
    stream = server.openai.chat.completions.create(
        model="any", messages=[user("Go")], stream=True, extra_body=ENDLESS | {"n": 8}
    )
    serving = workers_of(cluster.process, "Serve")
    assert len(serving) == 3  # the replicas and their controller
    server.process.send_signal(signal.SIGTERM)
    assert [c.finish_reason for chunk in stream for c in chunk.choices].count("length") == 8
    assert server.process.wait(180) == 0
    assert_all_end(serving)
    assert all(re.match(r"\d{4}-\d\d-\d\dT", line) for line in server.log)  # none is Ray's


@pytest.mark.thorough
def test_a_model_that_a_replica_cannot_open_is_one_line():
    pytest.importorskip("ray")
    done = treadle_command("serve", "-m", "./absent", "--port", 0, "--ray", "local", status=1)
    starting, error = done.stderr.splitlines()
    assert not done.stdout
    assert "Starting 1 worker" in starting
    assert re.fullmatch("treadle: the replica on .*: there is no file or folder ./absent", error)
