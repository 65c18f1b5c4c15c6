"""What providers mean by their replies and errors, whatever the status. It needs neither torch nor openai."""

import json
import re
from dataclasses import replace
from typing import Any, Literal

from seatrial.core.errors import InputError, clipped
from seatrial.engines.chat import Reply, Schema

Cause = Literal["bad_key", "no_credit", "too_long", "filtered"]

_REASONING = ("reasoning", "reasoning_text", "thinking")
_CODES: dict[Cause, set[str]] = {
    "filtered": {"content_filter", "content_policy_violation", "invalid_prompt", "bio_policy", "cyber_policy"},
    "no_credit": {"insufficient_quota", "billing_not_active", "billing_hard_limit_reached", "billing_error"},
    "bad_key": {"invalid_api_key", "authentication_error"},
    "too_long": {"context_length_exceeded", "exceed_context_size_error", "request_too_large"},
}
_WORDS: dict[Cause, re.Pattern[str]] = {
    "no_credit": re.compile(
        r"credit balance is too low|insufficient (?:account )?(?:balance|credits?|funds)|out of credits?"
        r"|billing hard limit|reached your specified (?:workspace )?api usage limits?|enable billing"
    ),
    "bad_key": re.compile(
        r"api[ _-]?key (?:is )?(?:not valid|invalid|expired)|(?:invalid|incorrect|pass a valid) (?:x-)?api[ _-]?key"
    ),
    "too_long": re.compile(
        r"(?:prompt|input) is too long|maximum (?:context|prompt|model) length|input token count .* exceeds"
        r"|exceeds? (?:the )?(?:available |model's )?context (?:size|window|limit|length)"
        r"|longer than the model's context|reduce the length of the messages"
    ),
}
_FILTER_REASONS = re.compile(
    r"content_filter|(?:image_)?(?:safety|prohibited_content|recitation)|blocklist|spii|model_armor"
    r"|guardrail_intervened|sensitive"
)
_CUT_REASONS = {"length", "model_length", "max_tokens"}
"""OpenAI's word, Mistral's for a full context, and that of gateways which pass on Anthropic's or Gemini's."""
_ABOUT_SCHEMAS = re.compile(r"response.?format|schema|grammar|guided|structured.output")


def cause_of(status: int, body: object) -> Cause | None:
    """Why a request failed, if for one of these reasons. `body` is the response's parsed JSON, or its text.

    Only the error's own code and message are read, since the rest may quote the request.

    >>> cause_of(400, [{"error": {"code": 400, "message": "API key not valid. Please pass a valid API key."}}])
    'bad_key'
    >>> cause_of(429, {"error": {"message": "Slow down."}}) is None
    True
    """
    error = _error_in(body)
    if isinstance(feedback := error.get("promptFeedback"), dict) and feedback.get("blockReason"):
        return "filtered"
    codes = {str(error.get(key)) for key in ("code", "type")}
    if coded := next((cause for cause, known in _CODES.items() if codes & known), None):
        return coded
    by_status: dict[int, Cause] = {401: "bad_key", 402: "no_credit", 413: "too_long"}
    # A rate limit speaks of tokens and quotas too, and passes.
    said = _own_message(error).casefold()[:500] if status in (200, 400, 403, 422) else ""
    return by_status.get(status) or next((cause for cause, words in _WORDS.items() if words.search(said)), None)


def message_of(body: object) -> str:
    return _own_message(_error_in(body)) or str(body)


def rejects_schema(status: int, body: object) -> bool:
    """Whether an error is about the `response_format`. Some servers send it with 500, and gateways with 200."""
    said = _own_message(_error_in(body)) if status == 200 else message_of(body)
    return status in (200, 400, 422, 500, 501) and _ABOUT_SCHEMAS.search(said.casefold()) is not None


def require_checkable(schema: Schema) -> None:
    """Before any request is paid for."""
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise InputError(
            f"replies cannot be checked against the schema, at {error.json_path}: {clipped(error.message, 200)}.\n"
            "Give a valid JSON schema, with patterns that Python's re module reads."
        ) from None


def breaks_schema(choice: dict[str, Any], schema: Schema) -> bool:
    """Whether the reply shows that the server did not enforce the schema. Of one that is cut, only the start can."""
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if (reply := reply_of(choice)).status != "ok" or reply.declined:
        return False
    if reply.cut:
        return not reply.text.startswith("{")
    try:
        answer = json.loads(reply.text, parse_constant=int)  # JSON has no NaN, and int() refuses it.
        # With a registry of its own, the validator downloads no reference.
        return not Draft202012Validator(schema, registry=Registry()).is_valid(answer)
    except Unresolvable as error:
        raise InputError(f'the schema has no "{clipped(error.ref)}".\nPut what it refers to under "$defs".') from None
    except (ValueError, RecursionError):
        return True


def is_filtered(finish_reason: object) -> bool:
    """Whether a filter ended the reply, in OpenAI's word or in Gemini's, Bedrock's or GLM's.

    >>> is_filtered("content_filter: PROHIBITED_CONTENT"), is_filtered("SAFETY"), is_filtered("stop")
    (True, True, False)
    """
    return isinstance(finish_reason, str) and _FILTER_REASONS.match(finish_reason.casefold()) is not None


def _error_in(body: object) -> dict[str, Any]:
    """Gemini wraps its error in a list, and some servers give only a text."""
    body = body[0] if isinstance(body, list) and body else body
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body}


def _own_message(error: dict[str, Any]) -> str:
    return next((text for key in ("message", "detail") if isinstance(text := error.get(key), str)), "")


def reply_of(choice: dict[str, Any]) -> Reply:
    if "error" in choice:
        return Reply(status="failed", error=choice["error"])
    message = choice["message"] if isinstance(choice.get("message"), dict) else {}
    if is_filtered(choice.get("finish_reason")):
        return Reply(status="filtered")
    if isinstance(refusal := message.get("refusal"), str) and refusal.strip():
        return Reply(refusal.strip(), declined=True)
    content = message.get("content")
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict))
        content = "".join(str(each.get("text") or "") for each in parts if each.get("type") not in _REASONING)
    is_cut = str(choice.get("finish_reason")).casefold() in _CUT_REASONS
    reply = Reply.of(content if isinstance(content, str) else None, cut=is_cut)
    tokens = token_records(choice)
    return replace(reply, log_probability=sum(each["logprob"] for each in tokens)) if tokens else reply


def token_records(choice: dict[str, Any]) -> list[dict[str, Any]]:
    return scored_records(choice["logprobs"].get("content")) if isinstance(choice.get("logprobs"), dict) else []


def scored_records(records: object) -> list[dict[str, Any]]:
    """The records, if every one has its number."""
    listed = records if isinstance(records, list) else []
    is_whole = all(isinstance(each, dict) and isinstance(each.get("logprob"), int | float) for each in listed)
    return listed if is_whole else []
