"""Models that load when they are named, in this process, where a test can hold a load still."""

import asyncio
import gc
import shutil
import threading
import weakref
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import wraps

import pytest
import tokenizers

import treadle
from tests.support.asgi import begin, client_of
from tests.support.server import PATIENCE
from tests.support.stores import Home
from tests.support.tiny import tiny_llama
from treadle import cluster
from treadle.server import ServerSettings, create_app

ONE, TWO = 100, 170  # budgets in MiB that hold so many of these models
OPTIONS = {"threads": 1, "max_batch_tokens": 32}
PROMPT = {"prompt": "the loom", "max_tokens": 8, "temperature": 0}
SAID = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
ROUTES = {
    "/v1/completions": PROMPT,
    "/v1/chat/completions": SAID,
    "/v1/messages": SAID,
    "/v1/messages/count_tokens": {"messages": SAID["messages"]},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/embeddings": {"input": "Hi"},
    "/generate": PROMPT,
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [9]},
}


def in_loop(test):
    @wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), PATIENCE))

    return run


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ("a", "b", "c", "wordy")}
    for seed, (name, folder) in enumerate(made.items()):
        tiny_llama(folder, seed=seed, vocab_size=5000 if name == "wordy" else 288)
    return made


@pytest.fixture(scope="module")
def replies(folders):
    def reply(folder):
        with treadle.load(folder, kv_cache_mib=1, **OPTIONS) as model:
            return model.generate(PROMPT["prompt"], max_new_tokens=8, temperature=0).text

    texts = {name: reply(folder) for name, folder in folders.items()}
    assert len(set(texts.values())) == len(texts)
    return texts


@pytest.fixture(scope="module", autouse=True)
def frozen(folders):
    """As `treadle serve` does. Otherwise each unload's collection would walk all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def store(folders, tmp_path, monkeypatch):
    """The folders of the local models a, b and c."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return {name: Home(tmp_path).add_to_lmstudio(f"team/{name}", folders[name]) for name in "abc"}


class HeldLoads:
    """Makes each load wait in its thread until `go` is set."""

    def __init__(self, monkeypatch):
        self.begun, self.go, load = threading.Event(), threading.Event(), treadle.load

        def held(*source, **options):
            self.begun.set()
            assert self.go.wait(PATIENCE)
            return load(*source, **options)

        monkeypatch.setattr(treadle, "load", held)

    async def one_begins(self):
        assert await asyncio.to_thread(self.begun.wait, PATIENCE)


class Served:
    def __init__(self, app, http):
        self.app, self.http = app, http
        self.models, self.on_demand = app.state.models, app.state.models.on_demand

    async def post(self, name, **more):
        return await self.http.post("/generate", json=PROMPT | {"model": name} | more)

    async def say(self, name, **more):
        response = await self.post(name, **more)
        assert response.status_code == 200, response.text
        return response.json()["text"]

    async def having(self, state="loaded"):
        cards = (await self.http.get("/v1/models")).json()["data"]
        return {card["id"] for card in cards if card["state"] == state}

    async def hold(self, name):
        """Stands for a request in flight, until the stack is closed."""
        stack = AsyncExitStack()
        await stack.enter_async_context(self.models.use(name))
        return stack

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.002)

    async def waits_for_room(self, name):
        task = asyncio.create_task(self.say(name))
        await self.until(lambda: self.on_demand._giving_way)
        return task


@asynccontextmanager
async def serving(budget=TWO, options=None, **settings):
    options, settings = OPTIONS | (options or {}), {"sources": ()} | settings
    app = create_app(
        ServerSettings(on_demand=True, memory_budget_mib=budget, load_options=options, **settings)
    )
    async with app.state.models.running(), client_of(app) as http:
        yield Served(app, http)
    assert app.state.models.on_demand.reserved == 0


@in_loop
async def test_every_route_loads_its_model_and_honours_keep_alive():
    async with serving() as server:
        for count, (route, body) in enumerate(ROUTES.items(), start=1):
            response = await server.http.post(route, json=body | {"model": "a", "keep_alive": "0s"})
            assert response.is_success or "llama model cannot embed" in response.text, route
            assert (server.on_demand.loads, await server.having()) == (count, set()), route
        for route, body in (ROUTES | {"/api/chat": SAID, "/api/generate": {}}).items():
            refused = await server.http.post(route, json=body | {"model": "a", "keep_alive": "1d"})
            assert (refused.status_code, "such as 5m" in refused.text) == (400, True), route
        refused = await server.post("a", keep_alive="soon")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "keep_alive")


@in_loop
async def test_reading_loads_nothing_and_renews_nothing():
    paths = "/v1/models", "/v1/models/a", "/health", "/health?deep=true", "/metrics"
    async with serving() as server:
        for path in paths:
            assert (await server.http.get(path)).status_code == 200
        assert (await server.http.get("/engine/view?model=a")).status_code == 404
        assert await server.having("unloaded") == {"a", "b", "c"}
        await server.say("a")
        used = server.on_demand.residents["a"].last_used
        for path in (*paths, "/engine/view?model=a"):
            assert (await server.http.get(path)).status_code == 200
        assert server.on_demand.residents["a"].last_used == used
        assert "treadle_loads_total 1.0" in (await server.http.get("/metrics")).text


@in_loop
async def test_the_least_recently_used_makes_room(replies):
    async with serving() as server:
        for name, loaded in zip("abaca", ["a", "ab", "ab", "ac", "ac"], strict=True):
            assert await server.say(name, keep_alive=-1) == replies[name]
            assert await server.having() == set(loaded)
            assert server.on_demand.reserved <= TWO * 2**20
        assert (server.on_demand.loads, server.on_demand.unloads) == (3, 1)


@in_loop
async def test_keep_alive_counts_from_the_last_request_and_stays_until_it_is_changed():
    async with serving(keep_alive="1h") as server:
        await server.say("a")
        await server.say("b", keep_alive=-1)
        await server.say("b")
        assert 3600 - PATIENCE < server.on_demand.residents["a"].seconds_left <= 3600
        assert (await server.models.status("b")).expires_at is None
        async with await server.hold("a"):
            await server.say("a", keep_alive="1ms")
            await server.models.unload("b")
            assert await server.having() == {"a"}
        await server.until(lambda: server.on_demand.unloads == 2)


@in_loop
async def test_an_idle_model_goes_before_a_busy_one_that_is_older():
    async with serving() as server, await server.hold("a"):
        await server.say("b")
        await server.say("c")
        assert await server.having() == {"a", "c"}


@in_loop
async def test_a_load_waits_for_requests_in_flight_but_not_for_later_ones(replies):
    async with serving(ONE) as server:
        async with await server.hold("a"):
            waiting = await server.waits_for_room("b")
            later = asyncio.create_task(server.hold("a"))  # which would keep a for ever
            assert (await server.having(), await server.having("loading")) == ({"a"}, {"b"})
        assert await waiting == replies["b"]
        await (await later).aclose()
        assert server.on_demand.loads == 3


@pytest.fixture
def sizes(monkeypatch, tmp_path, folders):
    """Sets what the models a to d are planned to take, in MiB."""
    Home(tmp_path).add_to_lmstudio("team/d", folders["a"])
    mib, plan = {}, treadle.plan_memory

    def sized(source, budget, **options):
        return replace(plan(source, ONE * 2**20, **options), size=mib[source[-1]] * 2**20)

    monkeypatch.setattr(treadle, "plan_memory", sized)
    return mib


@pytest.mark.parametrize("idle", ["", "d"])
@in_loop
async def test_a_load_that_fits_passes_one_that_waits_for_a_busy_model(sizes, replies, idle):
    sizes.update(a=70, b=70, c=30, d=30)
    async with serving(100) as server:
        for name in idle:
            await server.say(name)
        async with await server.hold("a"):
            waiting = await server.waits_for_room("b")
            assert await server.say("c") == replies["c"]
            assert await server.having() == {"a", "c"}
        assert await waiting == replies["b"]
        assert await server.having() == {"b", "c"}


@in_loop
async def test_a_load_does_not_take_the_room_that_an_earlier_one_counts_on(sizes, replies):
    sizes.update(a=70, b=90, c=30)
    async with serving(100) as server:
        async with await server.hold("a"):
            waiting = await server.waits_for_room("b")
            later = asyncio.create_task(server.hold("c"))  # which would keep b out for ever
            await server.until(lambda: server.on_demand.residents.get("c"))
            await server.until(lambda: server.on_demand.residents["c"].size)
            assert server.on_demand.reserved == 70 * 2**20
        assert await waiting == replies["b"]
        await (await later).aclose()


@in_loop
async def test_a_client_that_stops_waiting_for_room_costs_no_model_its_place():
    async with serving(ONE) as server, await server.hold("a"):
        (await server.waits_for_room("b")).cancel()
        await server.say("a")
        assert (server.on_demand.loads, await server.having("loading")) == (1, set())


@in_loop
async def test_requests_share_a_load_which_holds_up_no_other_model(monkeypatch, replies):
    async with serving() as server:
        await server.say("a")
        loads = HeldLoads(monkeypatch)
        leave = begin(server.app, "/generate", PROMPT | {"model": "b"})
        await loads.one_begins()
        await leave()
        others = asyncio.gather(*(server.say(name) for name in ("b", "B", "b:latest")))
        assert await server.say("a") == replies["a"]
        assert await server.having("loading") == {"b"}
        loads.go.set()
        assert await others == [replies["b"]] * 3
        assert server.on_demand.loads == 2


@in_loop
async def test_a_load_that_all_have_left_is_freed_at_shutdown(monkeypatch):
    async with serving() as server:
        loads = HeldLoads(monkeypatch)
        leave = begin(server.app, "/generate", PROMPT | {"model": "b"})
        await loads.one_begins()
        await leave()
        loads.go.set()
    assert server.on_demand.unloads == 1


@in_loop
async def test_a_failed_load_names_no_folder_and_can_be_tried_again(store, tmp_path, replies):
    file = store["a"] / "tokenizer.json"
    good = file.read_bytes()
    file.write_text("{}")
    async with serving(ONE) as server:
        for response in await asyncio.gather(server.post("a"), server.post("a")):
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (500, "load_failed")
            assert "a cannot be loaded: tokenizer.json is not a valid" in error["message"]
            assert tmp_path.name not in response.text
        file.write_bytes(good)
        assert await server.say("a") == replies["a"]


@in_loop
async def test_a_model_that_can_never_fit_is_refused_while_the_others_stay(tmp_path):
    tiny_llama(tmp_path / "large", max_position_embeddings=400_000)
    Home(tmp_path).add_to_lmstudio("team/large", tmp_path / "large")
    async with serving(ONE, {"context": 400_000}) as server, await server.hold("a"):
        response = await server.post("large")
        assert (response.status_code, response.json()["error"]["code"]) == (400, "model_too_large")
        assert "the budget has 100 MiB" in response.text
        assert server.models.find("a").current.model.config.context == 512


@in_loop
async def test_idle_models_go_when_other_programs_have_taken_the_memory(monkeypatch):
    async with serving() as server:
        await server.say("a")
        monkeypatch.setattr(treadle, "available_memory", lambda **options: 0)
        await server.say("b")
        assert await server.having() == {"b"}


@in_loop
async def test_a_name_is_never_a_path_or_a_download(folders, monkeypatch):
    monkeypatch.chdir(folders["a"].parent)
    monkeypatch.setattr(treadle, "plan_memory", None)  # the first step of any load
    names = str(folders["a"]), folders["a"].name, "../a", "~", "owner/repo", "a\0", "x" * 10**5
    async with serving() as server:
        for name in names:
            response = await server.post(name)
            assert response.json()["error"]["code"] == "model_not_found", name
        assert "model is required" in (await server.post(None)).text


@in_loop
async def test_a_model_that_is_added_changed_or_removed_is_seen(store, folders, tmp_path, replies):
    async with serving() as server:
        assert (await server.post("new")).status_code == 404
        folder = Home(tmp_path).add_to_lmstudio("team/new", folders["a"])
        async with server.models.use("new") as old:
            shutil.rmtree(folder)
            shutil.copytree(folders["b"], folder)
            assert await server.say("new") == replies["b"]
            out = await old.model.agenerate(PROMPT["prompt"], max_new_tokens=8, temperature=0)
            assert out.text == replies["a"]
        await server.until(lambda: server.on_demand.unloads == 1)
        assert (await server.http.post("/admin/reload", json={"model": "new"})).is_success
        assert server.on_demand.loads == 3
        shutil.rmtree(folder)
        assert (await server.post("new")).status_code == 404


@in_loop
async def test_a_pinned_model_stays_and_counts_against_the_budget(folders, replies):
    flags = {"sources": ("lmstudio://team/a",), "names": ("mine",)}
    async with serving(adapter_dir=str(folders["a"].parent), **flags) as server:
        for name, meant in {None: "a", "mine": "a", "a": "a", "b": "b", "c": "c"}.items():
            assert await server.say(name, keep_alive=0 if meant == "a" else None) == replies[meant]
        await server.models.unload("mine")
        assert (await server.having(), await server.having("unloaded")) == ({"mine", "c"}, {"b"})
        body = {"name": folders["b"].name, "model": "c"}
        assert "given with -m" in (await server.http.post("/admin/adapters/add", json=body)).text
    with pytest.raises(treadle.ResourceError, match=r"mine cannot be loaded: it needs \d+ MiB"):
        create_app(ServerSettings(on_demand=True, memory_budget_mib=9, **flags))


@in_loop
async def test_conversations_and_responses_outlive_their_model():
    async with serving(keep_alive=0) as server:

        async def respond(**body):
            body |= {"input": "Hi", "max_output_tokens": 2}
            return (await server.http.post("/v1/responses", json=body)).json()

        talk = (await server.http.post("/v1/conversations")).json()["id"]
        first = await respond(model="a", conversation=talk)
        for history in ({"conversation": talk}, {"previous_response_id": first["id"]}):
            second = await respond(model="b", **history)
            assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]


@in_loop
async def test_a_large_tokenizer_is_built_elsewhere_and_all_is_freed(
    folders, tmp_path, monkeypatch, replies
):
    Home(tmp_path).add_to_lmstudio("team/wordy", folders["wordy"])
    monkeypatch.setattr(tokenizers, "Tokenizer", None)  # building one here would hold the GIL
    async with serving() as server:

        def parts():
            model = server.models.find("wordy").current.model
            return weakref.ref(model), model.tokenizer.codec._process

        assert await server.say("wordy") == replies["wordy"]
        process = parts()[1]
        process.kill()
        process.wait()
        assert await server.say("wordy") == replies["wordy"]
        model, process = parts()
        gc.disable()  # the server must collect by itself
        try:
            await server.models.unload("wordy")
            assert model() is None
            assert process.returncode is not None
        finally:
            gc.enable()


@pytest.mark.parametrize("on_demand", [False, True])
@in_loop
async def test_a_pinned_model_reloads_its_tokenizer_elsewhere_and_ignores_keep_alive(
    folders, monkeypatch, replies, on_demand
):
    options, sources = OPTIONS | {"kv_cache_mib": 1}, (str(folders["wordy"]),)
    options["speculate"] = sources[0]  # a draft model's tokenizer is read too
    app = create_app(ServerSettings(sources=sources, on_demand=on_demand, load_options=options))
    monkeypatch.setattr(tokenizers, "Tokenizer", None)  # building one here would hold the GIL
    async with app.state.models.running(), client_of(app) as http:
        assert (await http.post("/admin/reload")).is_success
        for value in ("1d", "", [], {"for": 1}, True):
            response = await http.post("/v1/completions", json=PROMPT | {"keep_alive": value})
            assert response.json()["choices"][0]["text"] == replies["wordy"]
        process = app.state.models.find(None).current.model.tokenizer.codec._process
        process.kill()
        process.wait()
        for path in ("/health", "/health?deep=true"):
            response = await http.get(path)
            assert (response.status_code, "tokenizer" in response.text) == (503, True)


def test_ray_refuses_it():
    with pytest.raises(treadle.InputError, match="--on-demand does not run on Ray"):
        cluster.serve(ServerSettings(sources=(), on_demand=True), "local", None)
