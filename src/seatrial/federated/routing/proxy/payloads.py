"""OpenAI's format: a caller's request and its refusal, and telling a usable completion from a model's failure."""

import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from seatrial.engines.responses import cause_of, is_filtered

TOO_LONG = "the request is too long for it"
_REASONS = {"bad_key": "its key is refused", "no_credit": "its account has no credit", "too_long": TOO_LONG}
_ANSWERS = ("content", "tool_calls", "function_call", "refusal", "audio", "images")
_THOUGHTS = ("reasoning", "reasoning_content")
_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}}).encode()


@dataclass(frozen=True, slots=True)
class Query:
    body: dict[str, Any]
    """What goes on to the model: all but `routing`."""
    text: str
    vector: list[float] | None
    budget: float | None


async def read_query(request: Request, most_bytes: int) -> Query:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "unsupported_media_type", "Send JSON, with the header Content-Type: application/json.")
    too_large = Refusal(413, "request_too_large", f"The request is over the limit of {most_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > most_bytes:
            raise too_large
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"The request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise _invalid("The request must be a JSON object.")
    wishes = body.pop("routing", None) or {}
    if not isinstance(wishes, dict) or wishes.keys() - {"budget", "vector"}:
        raise _invalid('"routing" takes only "budget" and "vector".')
    budget, vector = wishes.get("budget"), wishes.get("vector")
    if budget is not None and not _is_number(budget):
        raise _invalid('"routing.budget" must be a number.')
    if vector is not None and not (isinstance(vector, list) and vector and all(map(_is_number, vector))):
        raise _invalid('"routing.vector" must be a list of numbers.')
    return Query(body, _text_of(body), vector, budget)


def _text_of(body: dict[str, Any]) -> str:
    """A completion's prompt, or the user's last message, which is what a log calls the query."""
    if "messages" not in body and "prompt" in body:
        prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        return "\n".join(each for each in prompts if isinstance(each, str))
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        raise _invalid('Give "messages", a list of objects with a role and a content.')
    content = next((each for each in reversed(messages) if each.get("role") == "user"), messages[-1]).get("content")
    parts = [each.get("text") for each in content if isinstance(each, dict)] if isinstance(content, list) else [content]
    return "\n".join(part for part in parts if isinstance(part, str))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e15


def _invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


class ModelFailure(Exception):
    """Another model may do better. The text names no address and quotes no reply, since callers see it.

    A failure is `lasting` if other requests will meet it too. `rejection` is the model's own word on a request that
    may be the caller's mistake.
    """

    def __init__(
        self, reason: str, *, status: int | None = None, lasting: bool = True, rejection: bytes | None = None
    ) -> None:
        super().__init__(reason)
        self.status, self.lasting, self.rejection = status, lasting, rejection


def failure_of(status: int, content: bytes) -> ModelFailure | Refusal:
    """What an error means, whichever status it came with."""
    reply = _parsed(content)
    cause = cause_of(status, content.decode(errors="replace") if reply is None else reply)
    if cause == "filtered":
        # That is the provider's answer, and no other model is asked.
        return Refusal(400, "content_filter", "The provider's content filter refused this request.")
    if cause:
        return ModelFailure(_REASONS[cause], lasting=cause != "too_long")
    if status in (400, 422):
        # Only another model can show whether the request is at fault, or this one is retired or lacks a feature.
        return ModelFailure(f"status {status}", status=status, lasting=False, rejection=content)
    return ModelFailure("its reply is no completion" if status == 200 else f"status {status}", status=status)


def require_completion(content: bytes) -> None:
    choices = _choices(content)
    if not choices:
        raise failure_of(200, content)
    if not any(_is_answer(choice, "message") for choice in choices):
        raise _empty()


class Stream:
    """A model's events. Nothing is let out before the first content, so until then another model can step in."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._events = _events(chunks)
        self._begun = self._answered = self._ended = False

    async def opening(self) -> bytes:
        held = bytearray()
        async for event in self._events:
            self._read(event)
            held += event
            if self._begun:
                return bytes(held)
        raise ModelFailure("its stream holds no completion")

    async def rest(self) -> AsyncIterator[bytes]:
        async for event in self._events:
            self._read(event)
            yield event
        if not self._ended:
            raise ModelFailure("its stream stopped before the end")
        if not self._answered:
            raise _empty()

    def _read(self, event: bytes) -> None:
        data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")).strip()
        if data == b"[DONE]":
            if not self._answered:
                raise _empty()
            self._ended = True
        elif data:
            for choice in _choices(data):
                self._answered |= _is_answer(choice, "delta")
                # Thoughts can take minutes, and a caller who heard nothing for so long would hang up.
                self._begun |= self._answered or _holds(choice.get("delta"), _THOUGHTS)
                self._ended |= bool(choice.get("finish_reason"))


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Whole events only, so that an error of ours can follow any of them."""
    waiting = b""
    async for chunk in chunks:
        waiting, start = waiting + chunk, 0
        for end in _END_OF_EVENT.finditer(waiting):
            yield waiting[start : end.end()]
            start = end.end()
        waiting = waiting[start:]
    if waiting.strip():
        yield waiting + b"\n\n"


def _choices(content: bytes) -> list[dict[str, Any]]:
    """Those of a reply or an event, unless it is an error. An event that only counts tokens has none."""
    reply = _parsed(content)
    if not isinstance(reply, dict) or reply.get("error") or reply.get("object") == "error":
        raise failure_of(200, content)
    listed = reply.get("choices")
    choices = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    if any(choice.get("error") or choice.get("finish_reason") == "error" for choice in choices):
        raise ModelFailure("its reply ends in an error")
    return choices


def _is_answer(choice: dict[str, Any], part: str) -> bool:
    # A prompt's continuation may be a line break alone, and so may the one token whose probabilities were asked for.
    plain = choice.get("text") or _holds(choice.get("logprobs"), ("content",))
    return bool(plain) or _holds(choice.get(part), _ANSWERS) or is_filtered(choice.get("finish_reason"))


def _holds(message: object, keys: tuple[str, ...]) -> bool:
    values = (message.get(key) for key in keys) if isinstance(message, dict) else ()
    return any(value.strip() if isinstance(value, str) else value for value in values)


def _empty() -> ModelFailure:
    return ModelFailure("its completion is empty", lasting=False)  # As when it thinks until `max_tokens`.


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None
