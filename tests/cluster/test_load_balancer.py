"""What is hard to bring about in a real cluster, with stand-ins for the replicas' handles."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest

import treadle

pytestmark = pytest.mark.extended

START = {"type": "http.response.start", "status": 200, "headers": []}
PART = {"type": "http.response.body", "body": b"data: {}\n\n", "more_body": True}
END = {"type": "http.response.body", "body": b"done"}
HANG, DIE = "hang", "die"


class Handle:
    """Each call of `respond` takes these steps after its receipt."""

    def __init__(self, *steps):
        self.steps, self.is_cancelled = steps, False
        self.respond = SimpleNamespace(remote=self._start)

    def options(self, stream):
        return self

    def _start(self, scope, body):
        self._left = [[], *self.steps]
        return self

    def cancel(self):
        self.is_cancelled = True

    def __aiter__(self):
        return self

    async def __anext__(self):
        from ray.exceptions import ActorDiedError

        if not self._left:
            raise StopAsyncIteration
        step = self._left.pop(0)
        if step == DIE:
            raise ActorDiedError
        if step == HANG:
            await asyncio.Future()
        return [dict(message) for message in step]


class Direct:
    """A handle that calls a real replica, in this process."""

    def __init__(self, replica):
        self.status = SimpleNamespace(remote=replica.status)
        self.respond = SimpleNamespace(remote=replica.respond)

    def options(self, stream):
        return self


def balancer_of(*handles):
    pytest.importorskip("ray")
    from treadle.cluster.load_balancer import LoadBalancer
    from treadle.server import ServerSettings

    return LoadBalancer(ServerSettings(sources=("model",)), handles)


def ask(balancer, method="POST", path="/v1/completions", drain_ends=False):
    """Gives the status and the body."""
    scope = {"type": "http", "method": method, "path": path, "query_string": b""}
    scope["headers"] = [(b"host", b"localhost")]

    async def run():
        incoming, sent = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request", "body": b"{}"})

        async def send(message):
            sent.append(message)
            if drain_ends and message == PART:
                task.cancel()

        await (task := asyncio.create_task(balancer(scope, incoming.get, send)))
        assert not sent[-1].get("more_body")
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])

    return asyncio.run(run())


def test_a_request_moves_on_when_its_replica_dies_before_answering():
    balancer = balancer_of(Handle(DIE), Handle([START, END]))
    assert ask(balancer) == (200, b"done")
    status, body = ask(balancer, "GET", "/health")
    assert (status, json.loads(body)["ready"]) == (200, 1)


def test_with_no_replica_left_requests_and_health_fail_and_metrics_say_why():
    balancer = balancer_of(Handle(DIE), Handle(DIE))
    assert ask(balancer)[0] == ask(balancer, "GET", "/health")[0] == 503
    status, body = ask(balancer, "GET", "/metrics")
    assert status == 200
    assert b'treadle_replica_up{replica="1"} 0.0' in body


def test_a_replica_whose_engine_has_died_is_unhealthy_and_idle_until_a_reload(tiny, monkeypatch):
    pytest.importorskip("ray")
    from treadle.cluster import replica
    from treadle.cluster.workers import WorkerPlan
    from treadle.server import ServerSettings

    monkeypatch.setattr(replica.connection, "is_node_on_loopback", lambda: False)
    settings = ServerSettings(sources=(str(tiny.folder),), load_options={"kv_cache_mib": 8})

    class InProcess(replica.Replica):
        def __init__(self):  # Ray Serve would await these two
            pass

        def __del__(self):
            pass

    async def main():
        replicas = [InProcess(), InProcess()]
        for each in replicas:
            await replica.Replica.__init__(each, settings, WorkerPlan(2, 1, 0))
        balancer = balancer_of(*map(Direct, replicas))
        client = httpx.AsyncClient(
            transport=httpx.ASGITransport(balancer), base_url="http://localhost"
        )

        async def health():
            await asyncio.gather(*(each.poll() for each in balancer.replicas))
            response = await client.get("/health")
            return response.status_code, response.json()["ready"], response.json().get("error")

        assert await health() == (200, 2, None)
        replicas[0]._app.state.models.find(None).current.model.close()
        assert await health() == (200, 1, None)
        with pytest.raises(treadle.TreadleError, match="has stopped"):  # so Ray would replace it
            await replicas[0].check_health()
        await replicas[1].check_health()
        for prompt in "ab":
            answer = await client.post("/generate", json={"prompt": prompt, "max_tokens": 1})
            assert (answer.status_code, answer.headers["x-replica"]) == (200, "1")
        replicas[1]._app.state.models.find(None).current.model.close()
        status, ready, error = await health()
        assert (status, ready) == (503, 0)
        assert "has stopped" in error
        assert (await client.post("/admin/reload")).status_code == 200
        assert await health() == (200, 2, None)
        for each in replicas:
            await each.check_health()
            await replica.Replica.__del__(each)

    asyncio.run(main())


def test_a_stream_that_outlasts_the_drain_ends_with_an_error_and_is_cancelled():
    handle = Handle([START, PART], HANG)
    _, body = ask(balancer_of(handle), drain_ends=True)
    error = json.loads(body.partition(b"event: error\ndata: ")[2])["error"]
    assert error["message"] == "the server is shutting down"
    assert handle.is_cancelled
