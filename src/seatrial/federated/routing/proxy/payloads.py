"""Reading a caller's request, and refusing one in the words that OpenAI clients expect."""

import json
import math
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request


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
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e15 and math.isfinite(value)


def _invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)
