"""Replies that are held to a JSON schema. jsonschema judges what llguidance lets a local model write."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch
import trl
from tokenizers import AddedToken

from seatrial.core.errors import InputError
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines import sampling
from seatrial.engines.endpoint import Endpoint
from seatrial.engines.local import LocalModel

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": -5, "maximum": 40}, "pet": {"enum": ["cat", "dog"]}},
    "required": ["n", "pet"],
    "additionalProperties": False,
}
ANSWER = '{"n": 7, "pet": "cat"}'
PROMPTS = ["hello", "what is the time, my good friend", "good"]
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


@pytest.fixture
def untrained(device):
    model = tiny_chat_model(chat_tokenizer(["hello my good friend"], 270), layers=1, width=16)
    model.model.resize_token_embeddings(320, mean_resizing=False)  # Many models have more logits than tokens.
    model.model.to(device)
    return model


@pytest.mark.parametrize("drawing", [{}, {"temperature": 1.0}, {"temperature": 2.0, "top_p": 0.8}])
def test_even_an_untrained_model_keeps_the_schema_in_any_batch(untrained, drawing, monkeypatch):
    monkeypatch.setattr(sampling, "_runs_ahead", lambda *_: True)
    replies = untrained.reply(PROMPTS, schema=SCHEMA, seed=[1, 2, 3], **drawing)
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert not reply.cut
    assert untrained.reply(PROMPTS[2:], schema=SCHEMA, seed=[3], **drawing)[0].tokens == replies[2].tokens


def test_the_probability_of_a_held_reply_is_the_models_own(untrained):
    (reply,) = untrained.reply(["hello"], schema=SCHEMA)
    whole = untrained.reply_log_probabilities([untrained.encode("hello")], [reply.tokens])
    assert reply.log_probability == pytest.approx(whole.item(), abs=1e-3)


def test_a_schema_that_cannot_be_compiled_is_explained(untrained):
    with pytest.raises(InputError, match="cannot be held to this schema"):
        untrained.reply(["hello"], schema=holding({"type": "string", "pattern": "(?=a)b"}))


@pytest.mark.parametrize(
    "schema",
    [{"name": "reply", "schema": SCHEMA}, {}, {"type": "array"}, json.dumps(SCHEMA), SCHEMA | {"required": {"n"}}],
)
def test_what_is_no_schema_of_an_object_is_refused(untrained, endpoint, schema):
    for model in (untrained, Endpoint("m", endpoint(lambda _: ANSWER))):
        with pytest.raises(InputError, match=r"JSON object|must be a dict|is not JSON"):
            model.reply(["hello"], schema=schema)


def holding(value):
    return {"properties": {"x": value}, "required": ["x"], "additionalProperties": False}


def test_a_mark_for_reasoning_inside_the_answer_is_text(untrained, endpoint):
    answer = {"x": "<think>a</think>b"}
    for model in (untrained, Endpoint("m", endpoint(lambda _: f"<think>Well.</think>{json.dumps(answer)}"))):
        assert json.loads(model.reply(["hello"], schema=holding({"const": answer["x"]}))[0].text) == answer


def test_a_schema_that_spells_out_the_end_of_a_reply_gives_no_half_answer(untrained):
    with pytest.raises(InputError, match="cannot be held to this schema"):
        untrained.reply(["hello"], schema=holding({"const": untrained.tokenizer.eos_token}))


def wishing(template, marks, wish, **options):
    """A model that writes `wish` where it may, and otherwise draws among the tokens that are allowed."""
    tokenizer = chat_tokenizer([], 260)
    tokenizer.add_tokens([AddedToken(each, special=True, normalized=False) for each in marks], special_tokens=True)
    tokenizer.chat_template, tokenizer.bos_token = (TEMPLATES / f"{template}.jinja").read_text(), "<|end|>"
    weights = tiny_chat_model(tokenizer, layers=1, width=16, context=2048).model
    wished = iter([*tokenizer.encode(wish, add_special_tokens=False), *[tokenizer.eos_token_id] * 200])
    weights.lm_head.register_forward_hook(lambda *given: given[2] + 50 * torch.eye(len(tokenizer))[next(wished)])
    return LocalModel(weights, tokenizer, template_options=options)


QWEN, THINK = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|return|>"]


@pytest.mark.parametrize(
    ("template", "marks", "reasoning"),
    [
        ("qwen3", QWEN + THINK, "<think>\nWell, {1}.\n</think>\n\n"),
        ("qwen3", QWEN, "\n<think>Well, {1}.</think>"),  # Its marks are several tokens each.
        ("qwen3_thinking_2507", QWEN + THINK, "Well, {1}.\n</think>\n\n"),  # The template opens the block.
        ("gptoss", HARMONY, "<|channel|>analysis<|message|>Well, {1}.<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_model_reasons_freely_and_only_its_answer_is_held(template, marks, reasoning):
    for answer in (ANSWER, "Seven cats."):
        model = wishing(template, marks, reasoning + answer)
        (reply,) = model.reply(["hello"], schema=SCHEMA, max_tokens=120)
        assert model.tokenizer.decode(reply.tokens).startswith(reasoning)
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.text == ANSWER or answer != ANSWER


def test_reasoning_that_is_switched_off_stays_off_and_reasoning_that_is_cut_is_no_answer():
    wish = "<think>Well, let me see." + ANSWER
    model = wishing("qwen3", QWEN + THINK, wish, enable_thinking=False)
    (reply,) = model.reply(["hello"], schema=SCHEMA)
    assert "<think>" not in model.tokenizer.decode(reply.tokens)
    assert wishing("qwen3", QWEN + THINK, wish).reply(["hello"], schema=SCHEMA, max_tokens=8)[0].status == "truncated"


def said(content, finish="stop", **message):
    return 200, {"choices": [{"message": {"content": content} | message, "finish_reason": finish}]}


def test_an_endpoint_gets_the_schema_as_a_strict_response_format(endpoint):
    sent = []
    model = Endpoint("m", endpoint(lambda request: sent.append(request) or f"<think>Well.</think>{ANSWER}"))
    assert model.reply(["hello"], schema=SCHEMA)[0].text == ANSWER
    model.reply(["hello"])
    described = {"name": "reply", "strict": True, "schema": SCHEMA}
    assert [each.get("response_format") for each in sent] == [{"type": "json_schema", "json_schema": described}, None]


@pytest.mark.parametrize(
    "answer", ["Seven cats.", '{"n": 41, "pet": "cat"}', f"```json\n{ANSWER}\n```", said("Let me see", "length")]
)
def test_a_server_that_ignores_the_schema_stops_the_run_and_its_reply_is_not_kept(endpoint, tmp_path, answer):
    answers = iter([answer, ANSWER])
    model = Endpoint("m", endpoint(lambda _: next(answers)), cache=tmp_path / "replies.sqlite", revision="1")
    with pytest.raises(InputError, match="did not hold"):
        model.reply(["hello"], schema=SCHEMA)
    assert model.reply(["hello"], schema=SCHEMA)[0].text == ANSWER


@pytest.mark.parametrize(
    "answer",
    [
        *(said('{"n": 4', word) for word in ("length", "model_length", "MAX_TOKENS")),
        *(said(None, "length"), said(None, refusal="No."), said("So", "content_filter")),
    ],
)
def test_a_reply_that_is_cut_refused_or_filtered_is_not_blamed_on_the_server(endpoint, answer):
    (reply,) = Endpoint("m", endpoint(lambda _: answer)).reply(["hello"], schema=SCHEMA)
    assert reply.cut or reply.declined or reply.status == "filtered"


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "'response_format' of type 'json_schema' is not supported"),
        (500, "Failed to parse grammar"),
        (200, "Structured outputs are not supported"),
    ],
)
def test_a_server_that_rejects_the_schema_is_not_asked_again_without_it(endpoint, status, message):
    address = endpoint(
        lambda request: (status, {"error": {"message": message}}) if "response_format" in request else ""
    )
    with pytest.raises(InputError, match="rejects the JSON schema"):
        Endpoint("m", address, retries=0).reply(["hello"], schema=SCHEMA)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"type": "str"}, r"at \$.properties.x.type"),
        ({"pattern": r"\p{L}"}, r"at \$.properties.x.pattern"),
        ({"$ref": "#/$defs/pet"}, 'has no "/\\$defs/pet"'),
        ({"type": "number", "maximum": 1}, "did not hold"),
    ],
)
def test_a_reply_that_cannot_be_checked_does_not_pass(endpoint, value, message):
    address = endpoint(lambda _: '{"x": NaN}' if "maximum" in value else '{"x": "a"}')
    with pytest.raises(InputError, match=message):
        Endpoint("m", address).reply(["hello"], schema=holding(value))


def test_the_cache_tells_schemas_apart_by_the_order_of_their_properties(endpoint, tmp_path):
    def in_order(request):
        return json.dumps(dict.fromkeys(request["response_format"]["json_schema"]["schema"]["properties"]))

    model = Endpoint("m", endpoint(in_order), cache=tmp_path / "replies.sqlite", revision="1")
    for names in (["why", "answer"], ["answer", "why"]):
        (reply,) = model.reply(["hello"], schema={"properties": {name: {} for name in names}})
        assert list(json.loads(reply.text)) == names


def test_a_request_field_cannot_replace_the_schema(endpoint):
    model = Endpoint("m", endpoint(lambda _: ANSWER), request_fields={"response_format": {"type": "json_object"}})
    with pytest.raises(InputError, match="request fields"):
        model.reply(["hello"], schema=SCHEMA)
