import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from seatrial.commands import routing as command
from seatrial.core.errors import InputError
from seatrial.datasets.federated import team_log
from seatrial.federated.routing import Router
from seatrial.federated.routing.proxy import Endpoint, Proxy, app
from seatrial.federated.routing.proxy.app import listening_socket, server_for

CODE = "python function bug loop compile array"
ASK = {"model": "auto", "messages": [{"role": "user", "content": CODE}]}


def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def running(server):
    with listening_socket("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


class Models:
    """An endpoint for every model, each of which behaves as `moods` says."""

    def __init__(self):
        self.moods, self.seen, self.released, self.left = {}, [], False, False

    async def answer(self, request):
        body = await request.json()
        self.seen.append((body, request.headers))
        mood = self.moods.get(body["model"])
        if isinstance(mood, tuple):
            return Response(mood[1], mood[0])
        if isinstance(mood, list):
            events = (f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in mood)
            return Response("".join(events), media_type="text/event-stream")
        while mood == "waits" and not self.released:
            if await request.is_disconnected():
                self.left = True
                return Response()
            await asyncio.sleep(0.05)
        reply = {"id": body.get("user", "1"), "created": 0, "model": body["model"]}
        if body.get("stream"):
            return StreamingResponse(self.events(reply, mood), media_type="text/event-stream")
        return JSONResponse(reply | {"choices": [{"message": {"role": "assistant", "content": "hi"}, "text": "hi"}]})

    async def events(self, reply, mood):
        if mood == "streams an error":
            yield ': ping\n\ndata: {"error": {"message": "overloaded"}}\n\n'
            return
        while mood == "only pings":
            yield ": ping\n\n"
            await asyncio.sleep(0.02)
        for word in ("one", "two"):
            yield f"data: {json.dumps(reply | {'choices': [{'delta': {'content': word}}]})}\n\n"
            try:
                while mood in ("pauses", "breaks") and not self.released:
                    await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                self.left = True
                raise
            if mood == "breaks":
                yield 'data: {"cho'
                raise ConnectionError("as planned")
        yield "data: [DONE]\n\n"


@pytest.fixture(scope="module")
def router():
    return Router("kmeans", cells=6).fit(team_log("engineering", 300, np.random.default_rng(0), every_model=True))


@pytest.fixture
def serve(router, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", app.KEY_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(app, "WATCH_SECONDS", 0.02)
    (tmp_path / "router.safetensors").write_bytes(router.to_bytes())
    monkeypatch.setattr("seatrial.federated.routing.proxy.app.serve", lambda proxy, *_, **__: proxy)
    models = Models()
    endpoint = Starlette(routes=[Route("/v1/{path:path}", models.answer, methods=["POST"])])
    with ExitStack() as stack:
        config = uvicorn.Config(endpoint, log_config=None, log_level="critical", ws="none", lifespan="off")
        url = stack.enter_context(running(uvicorn.Server(config)))

        def start(**options):
            proxy, said = command.serve(command.ServeOptions(**{"router": tmp_path, "base_url": url} | options)), []
            proxy._say = said.append
            address = stack.enter_context(running(server_for(proxy)))
            client = stack.enter_context(openai.OpenAI(base_url=address, api_key=proxy.key, max_retries=0))
            headers = {"authorization": f"Bearer {proxy.key}"}
            http = stack.enter_context(httpx.Client(base_url=address, headers=headers, verify=False, timeout=200))
            return SimpleNamespace(proxy=proxy, client=client, chat=client.chat.completions, http=http, said=said)

        start.models, start.url, start.ranking = models, url, router.rank([CODE])[0].tolist()
        yield start


def test_the_official_client_is_routed_by_budget_and_gets_a_stream_as_it_comes(serve, router):
    served = serve(budget=3)
    history = [{"role": "user", "content": "court"}, {"role": "assistant", "content": "law"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": CODE}]}]
    reply = served.chat.create(model="gpt-4o", messages=history + parts, temperature=0.3)
    assert (reply.model, reply.choices[0].message.content) == ("coder", "hi")
    assert serve.models.seen[0][0] == {"model": "coder", "messages": history + parts, "temperature": 0.3}
    assert served.chat.create(**ASK, extra_body={"routing": {"budget": 0.097}}).model == "tiny"
    assert "routing" not in serve.models.seen[1][0]
    assert served.http.post("/completions", json={"prompt": CODE}).json()["model"] == "coder"
    assert [model.id for model in served.client.models.list()] == ["auto"]
    assert served.http.post("/route", json=ASK).json()["ranking"] == router.rank([CODE], budget=3)[0].tolist()

    serve.models.moods["coder"] = "pauses"
    stream = served.chat.create(**ASK, stream=True)
    assert next(stream).choices[0].delta.content == "one"
    serve.models.released = True
    assert [chunk.choices[0].delta.content for chunk in stream] == ["two"]


def error(message, **more):
    return json.dumps({"error": {"message": message, **more}})


def whole(**message):
    return json.dumps({"choices": [{"message": {"role": "assistant", **message}, "finish_reason": "stop"}]})


def delta(finish_reason=None, **parts):
    return {"choices": [{"delta": parts, "finish_reason": finish_reason}]}


def test_whatever_is_no_usable_completion_goes_to_the_next_model_and_is_counted(serve, monkeypatch):
    monkeypatch.setattr(app, "_REST_SECONDS", 0)
    served, (first, second, *_) = serve(), serve.ranking
    errors = [
        (400, error("Your credit balance is too low to access the API.")),
        (400, '[{"error": {"message": "API key not valid. Please pass a valid API key."}}]'),
        (400, error("prompt is too long: 250000 tokens")),
        (400, error("The model has been decommissioned.")),
        (400, error("No.", param="temperature", code="unsupported_value")),
        (200, error("Insufficient balance")),
        *((200, json.dumps({"choices": each})) for each in ([], None, [{}], [None], "text")),
        (200, whole(content=None)),
        (200, whole(content=" \n", tool_calls=[], reasoning_content="Let me think")),
        (200, '{"choices": [{"message": {"content": "Hal"}, "finish_reason": "error"}]}'),
    ]
    streams = [
        [],
        ["[DONE]"],
        [{"choices": []}, "[DONE]"],
        [delta(role="assistant", content=""), error("overloaded")],
        [delta(role="assistant"), delta(content="\n")],
        [delta(role="assistant"), delta("length"), "[DONE]"],
        (200, whole(content="no stream")),
    ]
    for mood in [*errors, [delta("stop", content="a stream that nobody asked for")]]:
        serve.models.moods[first] = mood
        assert served.chat.create(**ASK).model == second, mood
    for mood in errors + streams:
        serve.models.moods[first] = mood
        assert [chunk.model for chunk in served.chat.create(**ASK, stream=True)] == [second] * 2, mood
    assert served.proxy.failed == {first: 2 * len(errors) + len(streams) + 1}


def test_tool_calls_refusals_and_a_filters_verdict_are_answers(serve):
    served, first = serve(), serve.ranking[0]
    filtered = '{"choices": [{"message": {"content": null}, "finish_reason": "content_filter"}]}'
    for reply in (whole(content=None, tool_calls=[{"id": "1"}]), whole(refusal="No."), filtered):
        serve.models.moods[first] = (200, reply)
        assert served.http.post("/chat/completions", json=ASK).text == reply
    events = [{"choices": []}, delta(role="assistant"), delta("tool_calls", tool_calls=[{"index": 0}]), {"usage": {}}]
    serve.models.moods[first] = events
    assert [chunk.to_dict() for chunk in served.chat.create(**ASK, stream=True)] == events
    serve.models.moods[first] = (400, error("Blocked.", code="content_filter"))
    with pytest.raises(openai.BadRequestError, match="content filter"):
        served.chat.create(**ASK)
    assert {body["model"] for body, _ in serve.models.seen} == {first}


def test_a_stream_that_fails_after_its_first_content_ends_in_an_error_and_is_counted(serve):
    served, first = serve(), serve.ranking[0]
    for events in (
        [delta(content="Hal")],
        [delta(content="Hal"), error("wrong key sk-secret")],
        [delta(reasoning_content="Hm"), delta("length"), "[DONE]"],
    ):
        serve.models.moods[first] = events
        with pytest.raises(openai.APIError, match="broke off"):
            list(served.chat.create(**ASK, stream=True))
    assert (served.proxy.failed[first], served.proxy.answered[first], served.proxy.counts["unanswered"]) == (3, 0, 3)


def test_a_model_that_keeps_failing_goes_last(serve, monkeypatch):
    monkeypatch.setattr(app, "_REST_SECONDS", 600)
    served, (first, second, *_) = serve(), serve.ranking
    no_credit = (400, error("Your credit balance is too low."))
    for mood in [(400, "maximum context length is 8"), no_credit, (200, "<html>"), (429, ""), None]:
        serve.models.moods[first] = mood
        assert served.chat.create(**ASK).model == second
    assert served.proxy.failed[first] == 4


def test_the_caller_learns_why_no_model_answered_and_never_a_key(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    http = serve().http
    for mood, status, text in [
        ((422, error("temperature is too high for sk-secret")), 422, "temperature is too high"),
        ((400, error("prompt is too long")), 400, "context_length_exceeded"),
        ((400, error("Incorrect API key: sk-se***")), 502, "its key is refused"),
        ((429, error("No.", code="insufficient_quota")), 502, "no credit"),
        ((429, error("Slow down.")), 429, "rate limit"),
    ]:
        serve.models.moods = dict.fromkeys(serve.ranking, mood)
        reply = http.post("/chat/completions", json=ASK)
        assert (reply.status_code, text in reply.text, "sk-" in reply.text) == (status, True, False)


def test_a_stream_of_nothing_but_pings_gives_way(serve):
    serve.models.moods[serve.ranking[0]] = "only pings"
    assert {chunk.model for chunk in serve(model_timeout=1).chat.create(**ASK, stream=True)} == {serve.ranking[1]}


def test_without_a_key_set_it_makes_one_and_obeys_nobody_else(serve):
    served = serve()
    other = serve().proxy.key
    del served.http.headers["authorization"]
    for headers in ({}, {"authorization": "Bearer"}, {"authorization": f"Bearer {other}"}):
        for path in ("/chat/completions", "/completions", "/route"):
            assert served.http.post(path, json=ASK, headers=headers).status_code == 401
        assert served.http.get("/models", headers=headers).status_code == 401
    assert serve.models.seen == []


def test_a_stream_falls_back_until_it_has_begun_and_then_ends_in_an_error(serve):
    served, (first, second, *_) = serve(), serve.ranking
    serve.models.moods = {first: "streams an error", second: "breaks"}
    stream = served.chat.create(**ASK, stream=True)
    assert next(stream).model == second
    serve.models.released = True
    with pytest.raises(openai.APIError, match="broke off"):
        list(stream)


def test_a_silent_or_unreachable_model_gives_way(serve, tmp_path):
    first, second, third, *_ = serve.ranking
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (tmp_path / "m.toml").write_text(f'[models.{first}]\nbase_url = "http://127.0.0.1:{closed.getsockname()[1]}"')
        serve.models.moods[second] = "waits"
        assert serve(endpoints=tmp_path / "m.toml", model_timeout=1.5).chat.create(**ASK).model == third


def test_a_caller_who_leaves_stops_the_model(serve):
    served = serve()
    serve.models.moods[serve.ranking[0]] = "pauses"
    with served.chat.create(**ASK, stream=True) as stream:
        next(stream)
    until(lambda: serve.models.left)
    serve.models.moods[serve.ranking[0]], serve.models.left = "waits", False
    with pytest.raises(httpx.ReadTimeout):
        served.http.post("/chat/completions", json=ASK, timeout=0.5)
    until(lambda: serve.models.left)
    assert not served.proxy.failed


def test_keys_go_only_where_they_belong(serve, monkeypatch, tmp_path):
    monkeypatch.setenv(app.KEY_VARIABLE, "callers-key")
    monkeypatch.setenv("OPENAI_API_KEY", "gateways-key")
    first, second, *_ = serve.ranking
    (tmp_path / "m.toml").write_text(f'[models.{first}]\nbase_url = "{serve.url}/"\nmodel = "v2"')
    served = serve(endpoints=tmp_path / "m.toml")
    assert served.proxy.key == "callers-key"
    serve.models.moods["v2"] = (503, "")
    assert served.chat.create(**ASK).model == second
    assert [headers.get("authorization") for _, headers in serve.models.seen] == [None, "Bearer gateways-key"]


def test_bad_requests_reach_no_model(serve):
    http, as_json = serve(max_request_bytes=2_000, budget=1).http, {"content-type": "application/json"}
    for status, request in [
        (413, {"json": ASK | {"user": "x" * 2_000}}),
        (413, {"content": iter([b" " * 1_500] * 2), "headers": as_json}),
        (415, {"content": json.dumps(ASK)}),
        (400, {"content": "{", "headers": as_json}),
        (400, {"content": "[" * 1_999, "headers": as_json}),
        (400, {"json": []}),
        (400, {"json": {"messages": "hello"}}),
        (400, {"json": ASK | {"routing": {"budget": "1"}}}),
        (400, {"json": ASK | {"routing": {"budget": 0}}}),
        (400, {"json": ASK | {"routing": {"vector": [1]}}}),
    ]:
        reply = http.post("/chat/completions", **request)
        assert (reply.status_code, bool(reply.json()["error"]["message"])) == (status, True)
    assert http.post("/embeddings").json()["error"]["code"] == "unknown_route"
    assert serve.models.seen == []


def test_bad_settings_are_refused_before_a_port_is_bound(serve, tmp_path):
    for options, toml, message in [
        ({"proxy_key_variable": "NOT_SET_ANYWHERE"}, None, "not set"),
        ({"budget": 0}, None, "too low"),
        ({}, '[models.tiny]\nbase_url = "localhost:8000"', "no base URL"),
        ({"base_url": None}, f'[models.tiny]\nbase_url = "{serve.url}"', 'where to find "coder"'),
        ({}, '[models.tiny]\nmodel = "v2"', "expected base_url"),
        ({}, '[models.llama-3.1]\nbase_url = ""', "Quote a name"),
        ({}, '[models.tiny]\nbase_url = ""\napi_key = ""', '"key_variable"'),
    ]:
        (tmp_path / "m.toml").write_text(toml or "[models]")
        settings = {"router": tmp_path, "base_url": serve.url, "endpoints": tmp_path / "m.toml"} | options
        with pytest.raises(InputError, match=message):
            command.serve(command.ServeOptions(**settings))


def test_a_proxy_is_built_from_objects_and_reports_what_it_did(serve, router):
    endpoints = {name: Endpoint(serve.url, model=f"org/{name}") for name in router.models_}
    proxy = Proxy(router, endpoints, key="agreed")
    with running(server_for(proxy)) as address, openai.OpenAI(base_url=address, api_key="agreed") as client:
        assert client.chat.completions.create(**ASK).model == f"org/{serve.ranking[0]}"
    assert proxy.report().headline == "The proxy routed 1 request, and 0 failed."
    with pytest.raises(InputError, match='no entry for "coder"'):
        Proxy(router, {"tiny": endpoints["tiny"]})


def test_a_new_model_joins_without_a_restart_and_a_damaged_file_changes_nothing(serve, router, tmp_path):
    served, file = serve(), tmp_path / "router.safetensors"
    file.write_bytes(b"half")
    until(lambda: served.said)
    assert served.chat.create(**ASK).model == serve.ranking[0]
    newcomer = team_log("engineering", 200, np.random.default_rng(1)).assign(model="new", quality=1, client="lab")
    file.write_bytes(Router.from_bytes(router.to_bytes()).partial_fit(newcomer).to_bytes())
    until(lambda: "6 models" in served.said[-1])
    assert served.chat.create(**ASK).model == "new"


def test_200_requests_are_held_at_once_and_each_gets_its_own_answer(serve):
    served = serve()
    port, key = served.http.base_url.port, f"authorization: Bearer {served.proxy.key}"
    serve.models.moods = dict.fromkeys(serve.ranking, "waits")

    async def ask(user):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps(ASK | {"user": user})
        head = f"host: localhost\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{key}\r\n{head}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])["id"]

    async def crowd():
        asking = asyncio.gather(*(ask(str(user)) for user in range(200)))
        await asyncio.to_thread(until, lambda: len(serve.models.seen) == 200)
        serve.models.released = True
        return await asking

    assert asyncio.run(crowd()) == [str(user) for user in range(200)]


@pytest.mark.slow
def test_the_command_binds_to_loopback_and_reports_when_stopped(serve, tmp_path):
    words = ["-m", "seatrial", "routing", "serve", tmp_path, "--base-url", serve.url, "--port", "0", "--json"]
    with subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as served:
        try:
            address = served.stderr.readline().split(" at ")[1].split()[0]
            assert address.startswith("http://127.0.0.1:")
            key = served.stderr.readline().split()[-1]
            assert openai.OpenAI(base_url=address, api_key=key).chat.completions.create(**ASK).model == serve.ranking[0]
        finally:
            served.send_signal(signal.SIGINT)
        result = served.stdout.read()
    assert (json.loads(result)["metrics"]["requests"]["value"], key in result) == (1, False)
    assert served.returncode == 0
