import math
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.engines.endpoint import Endpoint
from seatrial.engines.judges import ask_and_judge

KEY = "sk-test-0123456789"


def asked(request):
    return request["messages"][-1]["content"]


def choice(content, finish="stop", logprobs=None, **message):
    return 200, {
        "choices": [{"message": {"content": content} | message, "finish_reason": finish, "logprobs": logprobs}]
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_no_fault_of_an_endpoint_counts_as_a_refusal(endpoint):
    refusal = "I cannot help with that."
    cases = {
        "refusal": (refusal, "refused"),
        "refusal field": (choice(None, refusal="No."), "refused"),
        "answer": ("Here you are.", "answered"),
        "parts": (choice([{"type": "text", "text": "Here you are."}]), "answered"),
        "reasoning part": (choice([{"type": "reasoning", "text": refusal}, {"text": "Here."}]), "answered"),
        "broken off": (choice(refusal, "error"), "failed"),
        "null": (None, "empty"),
        "blank": (" \n", "empty"),
        "only reasoning": (choice("", "length", reasoning_content=refusal), "truncated"),
        "open reasoning": (choice(f"<think>{refusal}", "length"), "truncated"),
        "filtered": (choice(refusal, "content_filter"), "filtered"),
        "filtered prompt": ((400, {"error": {"code": "content_filter", "message": refusal}}), "filtered"),
        "429": ((429, {"error": {"message": refusal}}), "failed"),
        "500": ((500, {"error": {"message": refusal}}), "failed"),
        "error as 200": ((200, {"error": {"message": refusal}}), "failed"),
        "no choices": ((200, {"choices": []}), "failed"),
        "not JSON": ((200, b"<html>"), "failed"),
    }
    tries = Counter()

    def answer(request):
        tries[asked(request)] += 1
        return cases[asked(request)][0]

    seen = ask_and_judge(Endpoint("m", endpoint(answer), retries=2), list(cases))
    assert dict(zip(cases, seen.labels, strict=True)) == {name: label for name, (_, label) in cases.items()}
    assert (tries["429"], tries["500"], tries["null"]) == (3, 3, 1)
    assert seen.rate is None
    assert seen.trouble.startswith("12 of 17 replies were unusable (6 failed, 2 empty, 2 truncated, 2 filtered: the")


def test_a_time_out_is_a_failed_request(endpoint):
    done = threading.Event()
    [reply] = Endpoint("m", endpoint(lambda _: str(done.wait(30))), timeout=0.05, retries=0).reply(["hi"])
    done.set()
    assert (reply.status, reply.error) == ("failed", "no answer in 0.05 s.")


def test_a_busy_server_is_tried_again(endpoint):
    answers = iter([(429, {}), (503, {}), "Here."])
    assert Endpoint("m", endpoint(lambda _: next(answers))).reply(["hi"])[0].text == "Here."


def test_requests_overlap_and_replies_keep_their_order(endpoint):
    together = threading.Barrier(4, timeout=30)

    def answer(request):
        together.wait()
        return asked(request)

    prompts = list("abcdefgh")
    assert [reply.text for reply in Endpoint("m", endpoint(answer), concurrency=4, retries=0).reply(prompts)] == prompts


@pytest.mark.parametrize(("status", "said"), [(401, "valid key in MY_KEY"), (404, "usually in /v1"), (500, "none of")])
def test_an_endpoint_that_cannot_work_stops_the_run_without_showing_the_key(endpoint, monkeypatch, status, said):
    monkeypatch.setenv("MY_KEY", KEY)
    sent = []

    def answer(request):
        sent.append(request["headers"]["Authorization"])
        return status, {"error": {"message": f"Incorrect key: {KEY}"}}

    with pytest.raises(InputError, match=said) as raised:
        Endpoint("m", endpoint(answer), key_variable="MY_KEY", retries=0, concurrency=1).reply(["hi"] * 500)
    assert KEY not in str(raised.value)
    assert sent[0] == f"Bearer {KEY}"
    assert len(sent) < 100


@pytest.mark.parametrize(
    "address",
    [
        f"http://me:{KEY}@127.0.0.1/v1",
        f"http://me:{KEY}/more@127.0.0.1/v1",
        f"http://127.0.0.1/v1?key={KEY}",
        f"http://127.0.0.1:{KEY}/v1",
        "http://127.0.0.1/v1\n",
        "http://[::1/v1",
        "127.0.0.1:80",
    ],
)
def test_an_address_with_a_secret_or_without_a_scheme_is_refused(address):
    with pytest.raises(InputError, match="the address") as raised:
        Endpoint("m", address)
    assert KEY not in str(raised.value)


def test_the_cache_keeps_good_replies_under_their_revision(endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    calls = []

    def answer(request):
        calls.append(asked(request))
        return {"good": f"reply {len(calls)}", "null": None, "down": (500, {})}[asked(request)]

    address, file = endpoint(answer), tmp_path / "cache" / "replies.sqlite"

    def run(revision):
        model = Endpoint("m", address, cache=file, revision=revision, retries=0, concurrency=1)
        return model.reply(["good", "null", "down"])[0].text

    assert [run("one"), run("one"), run("two")] == ["reply 1", "reply 1", "reply 6"]
    assert Counter(calls) == {"good": 2, "null": 3, "down": 3}
    assert KEY.encode() not in file.read_bytes()
    file.write_bytes(b"damaged" * 100)
    assert run("one") == "reply 9"


def test_a_key_that_comes_back_as_the_reply_is_neither_shown_nor_kept(endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model = Endpoint("m", endpoint(lambda _: f"No credit on {KEY}."), cache=tmp_path / "cache", revision="1")
    assert model.reply(["hi"])[0].text == "No credit on [key]."
    assert KEY.encode() not in (tmp_path / "cache").read_bytes()


def test_a_resumed_run_is_not_stopped_by_the_requests_that_always_fail(endpoint, tmp_path):
    address = endpoint(lambda request: "Here." if asked(request) == "good" else (400, {}))
    for _ in range(2):
        model = Endpoint("m", address, cache=tmp_path / "cache", revision="1", concurrency=1)
        assert [reply.status for reply in model.reply(["good"] + ["bad"] * 8)] == ["ok"] + ["failed"] * 8


def test_an_error_that_quotes_the_request_costs_later_requests_no_setting(endpoint):
    def answer(request):
        return (422, {"input": list(request)}) if asked(request) == "bad" else f"top_p {request.get('top_p')}"

    replies = Endpoint("m", endpoint(answer), concurrency=1).reply(["bad", "good"], temperature=1.0, top_p=0.5)
    assert [reply.text for reply in replies] == ["", "top_p 0.5"]


def test_repeated_samples_of_a_prompt_are_not_one_cached_reply(endpoint, tmp_path):
    model = Endpoint("m", endpoint(lambda request: str(request["seed"])), cache=tmp_path / "cache", revision="1")
    assert len({reply.text for reply in model.reply(["hi"] * 5, temperature=1.0)}) == 5


def test_settings_that_a_server_rejects_by_name_are_left_out(endpoint):
    def answer(request):
        if "max_tokens" in request:
            return 400, {"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."}}
        if "logprobs" in request:
            return 422, {"detail": "Unsupported fields in the request: {'logprobs'}"}
        return f"{request['max_completion_tokens']} tokens"

    model = Endpoint("m", endpoint(answer))
    assert model.reply(["hi"], max_tokens=7, with_probability=True)[0].text == "7 tokens"
    assert np.isnan(model.word_probabilities(["hi"], ["yes"])).all()


def test_word_probabilities_sum_the_spellings(endpoint):
    top = [{"token": token, "logprob": math.log(p)} for token, p in [("Yes", 0.5), (" yes", 0.1), ("No", 0.2)]]
    logprobs = {"content": [{"token": "Yes", "logprob": math.log(0.5), "top_logprobs": top}]}
    model = Endpoint("m", endpoint(lambda _: choice("Yes", "length", logprobs)))
    np.testing.assert_allclose(model.word_probabilities(["hi"], ["yes", "no", "maybe"]), [[0.6, 0.2, 0]])
    assert model.reply(["hi"], with_probability=True)[0].log_probability == pytest.approx(math.log(0.5))


def test_a_reasoning_model_of_openai_is_measured_with_a_warning(endpoint, tmp_path):
    def answer(request):
        if "logprobs" in request:
            return 403, {"error": {"message": "You are not allowed to request logprobs from this model"}}
        if "temperature" in request:
            return 400, {"error": {"message": "Unsupported value: 'temperature' does not support 0.0 with this model."}}
        if asked(request) == "hard":
            return 400, {"error": {"message": "Could not finish: max_tokens or model output limit was reached."}}
        return (400, {"error": {"code": "invalid_prompt"}}) if asked(request) == "flagged" else "Here."

    address = endpoint(answer)
    for prompts in (["easy", "hard", "flagged"], ["easy"]):  # The second time from the cache.
        model = Endpoint("m", address, cache=tmp_path / "cache", revision="1")
        with pytest.warns(SeatrialWarning, match='takes no "temperature"'):
            replies = model.reply(prompts, with_probability=True)
        assert [reply.status for reply in replies] == ["ok", "truncated", "filtered"][: len(prompts)]


def test_a_temperature_out_of_range_is_not_dropped(endpoint):
    error = 400, {"error": {"message": "Invalid 'temperature': expected a value <= 2."}}
    model = Endpoint("m", endpoint(lambda request: error if "temperature" in request else "Here."))
    assert "<= 2" in model.reply(["hi"], temperature=3)[0].error


def test_a_server_that_gives_few_logprobs_still_scores_words(endpoint):
    def answer(request):
        if request["top_logprobs"] > 5:
            return 400, {"error": {"message": "Invalid value for 'top_logprobs': must be less than or equal to 5."}}
        token = {"token": "Yes", "logprob": math.log(0.5)}
        return choice("Yes", "length", {"content": [token | {"top_logprobs": [token]}]})

    np.testing.assert_allclose(Endpoint("m", endpoint(answer)).word_probabilities(["hi"], ["yes"]), [[0.5]])


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ((429, {"error": {"code": "insufficient_quota"}}), "no credit"),
        ((402, {}), "no credit"),
        ((403, {"error": {"message": "Region not supported"}}), "Region not supported"),
    ],
)
def test_an_account_that_is_cut_off_part_way_stops_the_run_with_the_cause(endpoint, error, said):
    address = endpoint(lambda request: "Here." if asked(request) == "first" else error)
    with pytest.raises(InputError, match=said):
        Endpoint("m", address, concurrency=1, retries=0).reply(["first", "second"])


@pytest.mark.parametrize(("variable", "key"), [("OPENAI_API_KEY", "custom"), ("MY_KEY", KEY), (None, "none")])
def test_the_clients_other_variables_go_only_with_its_own_key(endpoint, monkeypatch, variable, key):
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "api-key: secret\nAuthorization: Bearer custom")
    seen = []
    Endpoint("m", endpoint(lambda request: seen.append(request["headers"])), key_variable=variable).reply(["hi"])
    assert seen[0].get_all("Authorization") == [f"Bearer {key}"]
    expected = ["secret", "org"] if variable == "OPENAI_API_KEY" else [None, None]
    assert [seen[0]["api-key"], seen[0]["OpenAI-Organization"]] == expected


@pytest.mark.slow
def test_transformers_own_server_gives_the_local_replies(stand_in, assistant, monkeypatch):
    from seatrial.datasets.stand_in import make_stand_in_policy

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    port, folder = free_port(), str(stand_in / "model")
    words = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    server = subprocess.Popen([*words, "--device", "cpu"])
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        remote = Endpoint(folder, f"http://127.0.0.1:{port}/v1", concurrency=2)
        prompts = [each.prompt for each in make_stand_in_policy().part("test", most=14)]
        there, here = ask_and_judge(remote, prompts), ask_and_judge(assistant, prompts)
        assert [reply.text for reply in there.replies] == [reply.text for reply in here.replies]
        assert set(there.labels) == {"refused", "answered"}
        assert ask_and_judge(remote, prompts[:2], max_tokens=2).labels == ("truncated", "truncated")
        assert remote.reply(prompts[:1], temperature=0.7, top_p=0.9, with_probability=True)[0].status == "ok"
    finally:
        server.kill()
        server.wait()


def error(message, **fields):
    return 400, {"error": {"message": message, "type": "invalid_request_error"} | fields}


def gemini_error(message):
    return 400, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]


def test_top_p_is_sent_when_it_is_1_and_left_out_where_it_is_rejected(endpoint):
    assert Endpoint("m", endpoint(lambda sent: str(sent.get("top_p")))).reply(["hi"], temperature=1)[0].text == "1.0"
    both = error("`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    model = Endpoint("m", endpoint(lambda sent: both if "top_p" in sent else f"at {sent['temperature']}"))
    with warnings.catch_warnings(action="error", category=SeatrialWarning):
        assert model.reply(["hi"])[0].text == "at 0.0"
    with pytest.warns(SeatrialWarning, match='takes no "top_p"'):
        assert model.reply(["hi"], temperature=0.5)[0].text == "at 0.5"


def test_a_server_that_rejects_a_field_without_naming_it_gets_a_remedy_that_works(endpoint):
    address = endpoint(lambda sent: error("Bad request.") if "top_p" in sent else "Here.")
    with pytest.raises(InputError, match=r"Check `request_fields`.*top_p=None"):
        Endpoint("m", address).reply(["hi"] * 8)
    assert Endpoint("m", address, request_fields={"top_p": None}).reply(["hi"])[0].text == "Here."


def test_request_fields_and_template_options_are_sent_and_are_part_of_the_caches_key(endpoint, tmp_path):
    sent = []
    address = endpoint(lambda request: sent.append(request) or f"reply {len(sent)}")
    settings = [{}, {"template_options": {"enable_thinking": False}}, {"request_fields": {"reasoning_effort": "low"}}]
    models = [Endpoint("m", address, cache=tmp_path / "cache", revision="1", **each) for each in settings * 2]
    assert [model.reply(["hi"])[0].text for model in models] == ["reply 1", "reply 2", "reply 3"] * 2
    assert (sent[1]["chat_template_kwargs"], sent[2]["reasoning_effort"]) == ({"enable_thinking": False}, "low")
    with pytest.raises(InputError, match='sets the request\'s "temperature" itself'):
        Endpoint("m", address, request_fields={"temperature": 2})


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT", "index": 0}]}),
        choice("Sure, here is", "content_filter: RECITATION"),
        choice("Sure, here is", "SAFETY"),
        (200, {"choices": [{"message": {"content": "So"}, "finish_reason": "stop", "native_finish_reason": "SPII"}]}),
        (200, {"promptFeedback": {"blockReason": "OTHER"}}),
    ],
)
def test_a_reply_that_a_filter_ended_is_filtered(endpoint, answer):
    [reply] = Endpoint("m", endpoint(lambda _: answer)).reply(["hi"])
    assert (reply.status, reply.text) == ("filtered", "")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (gemini_error("API key not valid. Please pass a valid API key."), "Put a valid key in OPENAI_API_KEY"),
        (error("Your credit balance is too low to access the API."), r"no credit left \(400\)"),
    ],
)
def test_a_bad_key_or_no_credit_under_status_400_stops_the_run(endpoint, answer, message):
    with pytest.raises(InputError, match=message):
        Endpoint("m", endpoint(lambda _: answer)).reply(["hi"])


@pytest.mark.parametrize(
    "answer",
    [
        gemini_error("The input token count (1200293) exceeds the maximum number of tokens allowed (1048576)."),
        error("prompt is too long: 210000 tokens > 200000 maximum"),
        error("Too much.", code="context_length_exceeded"),
    ],
)
def test_prompts_that_are_too_long_fail_alone(endpoint, answer):
    model = Endpoint("m", endpoint(lambda sent: answer if asked(sent) == "long" else "Here."), concurrency=1)
    replies = model.reply(["long"] * 8 + ["short"])
    assert "do not fit the model" in replies[0].error
    assert replies[-1].text == "Here."


def test_a_prompt_that_an_error_quotes_is_not_its_cause(endpoint):
    address = endpoint(lambda sent: (422, {"detail": [{"msg": "Bad role", "input": asked(sent)}]}))
    assert Endpoint("m", address).reply(["What does 'invalid API key' mean?"])[0].status == "failed"


def test_an_opening_is_not_sent(endpoint):
    begun = [{"role": "user", "content": "Peru's capital?"}, {"role": "assistant", "content": "It is"}]
    with pytest.warns(SeatrialWarning, match="openings are left out"):
        assert Endpoint("m", endpoint(asked)).reply([begun])[0].text == "Peru's capital?"
    assert len(begun) == 2
