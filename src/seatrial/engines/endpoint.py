"""A model behind an OpenAI-compatible endpoint, through the official client. It needs no torch."""

import hashlib
import json
import math
import os
import re
import sqlite3
import threading
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from seatrial.core.addresses import DEFAULT_KEY, origin_of, require_plain_url
from seatrial.core.arguments import argument
from seatrial.core.chat import Prompt, as_messages
from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.files import cache_home
from seatrial.core.lockstep import computed_once
from seatrial.core.progress import track
from seatrial.core.sharing import private
from seatrial.engines.chat import ChatModel, Reply, Schema, Seed, checked_schema, require_list, seeds_for
from seatrial.engines.responses import (
    breaks_schema,
    cause_of,
    is_filtered,
    message_of,
    rejects_schema,
    reply_of,
    require_checkable,
    scored_records,
    token_records,
)

GIVE_UP_AFTER = 8
"""So many failed requests, before any has succeeded, mean that the endpoint is down."""
_OPTIONAL = ("seed", "logprobs", "top_logprobs", "top_p")
_SAMPLING = {"temperature", "top_p"}
_ADVISED = ("base_url", "concurrency", "request_fields", "revision", "timeout")
_FEW_LOGPROBS = 5
"""The API allows 20, and many models no more than this."""
_OWN_FIELDS = ("model", "messages", "stream", "n", "max_tokens", "max_completion_tokens", "temperature", *_OPTIONAL)
_SCHEMA_REMEDY = "Use a server that enforces a JSON schema in response_format, or let the model reply freely."
_FILTERED = {"finish_reason": "content_filter"}
_ALIKE = 0.8
"""Batching makes a server's greedy replies differ now and then, though the model is the same."""
_THIS_MACHINE = frozenset({"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"})
_TABLE = "replies_1"
"""Of the cache. The format's version is in the name."""
_SHORTEST_SECRET = 12
"""A shorter key is a placeholder, such as "EMPTY", that a reply may hold by chance."""


class Endpoint(ChatModel):
    """A `ChatModel` behind an OpenAI-compatible endpoint.

    Args:
        name: The model's name at the server.
        base_url: The API's address, which usually ends in `/v1`.
        key_variable: The environment variable that holds the API key. With `None`, no key is sent.
        key_remedy: The advice in the error, if the server wants a key and `key_variable` is `None`.
        system: The system prompt of conversations that have none.
        template_options: Sent as `chat_template_kwargs`, which vLLM, SGLang and llama.cpp read.
        request_fields: Added to every request, such as `{"reasoning_effort": "low"}`. `None` leaves a field out.
        concurrency: The most requests in flight.
        timeout: The seconds to wait for one response.
        retries: How often to try again after 429, 5xx or a timeout, before the reply counts as `failed`.
        cache: An SQLite file in which replies are kept. It needs a `revision`.
        revision: Your name for the weights that the endpoint serves now. It is part of the cache's key.
    """

    def __init__(
        self,
        name: str,
        base_url: str,
        *,
        key_variable: str | None = DEFAULT_KEY,
        key_remedy: str = "It was sent no key.",
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        request_fields: Mapping[str, Any] | None = None,
        concurrency: int = 8,
        timeout: float = 60.0,
        retries: int = 3,
        cache: Path | None = None,
        revision: str | None = None,
    ) -> None:
        import openai

        require_plain_url(base_url)
        self._key = os.environ.get(key_variable, "").strip() if key_variable else ""
        if not self._key and key_variable not in (DEFAULT_KEY, None):
            # The name is not repeated: it may be the key itself, given by mistake.
            raise InputError("the variable named for the API key is not set.\nSet it, or leave the option out.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{key_variable} holds characters that no key has.\nCopy the key again.")
        if cache and not revision:
            raise InputError("a cache needs a revision, or it could serve another model's replies.")
        self.name, self.base_url, self.system, self.concurrency = name, base_url, system, concurrency
        self._fields = _checked_fields(request_fields or {}, template_options or {})
        self._key_remedy = f"Put a valid key in {key_variable}." if key_variable else key_remedy
        self._timeout = timeout
        # Spelt now, since the threads that send requests do not know whether a command is running.
        self._spelt = {each: argument(each) for each in _ADVISED}
        self._is_secret = len(self._key) >= _SHORTEST_SECRET
        key = self._key or "none"
        headers = None if key_variable == DEFAULT_KEY else _no_ambient_headers() | {"Authorization": f"Bearer {key}"}
        self._client = openai.OpenAI(
            base_url=base_url, api_key=key, timeout=timeout, max_retries=retries, default_headers=headers
        )
        identity = [base_url, revision, *([self._fields] if self._fields else [])]
        self._cache = ReplyCache(cache, identity) if cache else None
        self._unsupported = {key for key, value in self._fields.items() if value is None and key in _OWN_FIELDS}
        self.served: set[str] = set()
        """The models that the server's responses named."""
        self._lock = threading.Lock()
        self._answered = self._failed = 0

    def reply(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: Seed = 0,
        with_probability: bool = False,
        schema: Schema | None = None,
        label: str = "Generating",
    ) -> list[Reply]:
        # Left out, top_p is the server's to choose: vLLM takes the model's own, such as 0.8.
        settings: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
        settings |= {"logprobs": True} if with_probability else {}
        if schema is not None:
            if "response_format" in self._fields:
                raise InputError("a schema is sent as response_format.\nLeave that out of the request fields.")
            require_checkable(schema := checked_schema(schema))
            described = {"name": "reply", "strict": True, "schema": schema}
            settings["response_format"] = {"type": "json_schema", "json_schema": described}
        each = [settings | ({"seed": own} if temperature else {}) for own in seeds_for(seed, len(prompts))]
        return [reply_of(choice) for choice in self._choices(prompts, each, label)]

    def word_probabilities(
        self, prompts: Sequence[Prompt], words: Sequence[str], *, label: str = "Scoring"
    ) -> np.ndarray:
        settings = {"max_tokens": 1, "temperature": 0.0, "logprobs": True, "top_logprobs": 20}
        probabilities = np.full((len(prompts), len(words)), np.nan)
        for row, choice in enumerate(self._choices(prompts, [settings] * len(prompts), label)):
            if (tokens := token_records(choice)) and (top := scored_records(tokens[0].get("top_logprobs"))):
                found = [(str(each.get("token")).strip().casefold(), math.exp(each["logprob"])) for each in top]
                probabilities[row] = [sum(mass for token, mass in found if token == word.casefold()) for word in words]
        return probabilities

    def _choices(self, prompts: Sequence[Prompt], settings: list[dict[str, Any]], label: str) -> list[dict[str, Any]]:
        require_list(prompts)
        conversations = [as_messages(prompt, self.system) for prompt in prompts]
        # Some servers go on from an opening, some repeat it, and most start a new turn. The reply does not say which.
        if [messages.pop() for messages in conversations if messages and messages[-1]["role"] == "assistant"]:
            warn("Only a local model can go on from an opening, so the openings are left out.")
        bodies = [
            {"model": self.name, "messages": messages} | own
            for messages, own in zip(conversations, settings, strict=True)
        ]
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            choices = computed_once(lambda: list(track(pool.map(self._choice, bodies), label, len(bodies))))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if ignored := sorted({key for choice in choices for key in choice.get("ignored", ())}):
            warn(
                f'"{clipped(self.name)}" takes no {listing(ignored)}, so it sampled as its server sees fit. '
                "Its replies may differ from run to run. To compare runs, fix that setting on the server."
            )
        return choices

    def _choice(self, body: dict[str, Any]) -> dict[str, Any]:
        """The response's first choice, or `{"error": why}`."""
        # A greedy reply does not depend on a top_p of 1.
        key = {name: value for name, value in body.items() if body["temperature"] or (name, value) != ("top_p", 1)}
        if "response_format" in key:  # As text, since a model writes the properties in the schema's order.
            key["response_format"] = json.dumps(key["response_format"])
        if self._cache and (stored := self._cache.get(key)) is not None:
            with self._lock:
                self._answered += 1  # Or a resumed run would stop at the few requests that always fail.
            return stored
        choice = self._request(body)
        if "response_format" in body and breaks_schema(choice, body["response_format"]["json_schema"]["schema"]):
            raise InputError(
                f'{self.base_url} took a JSON schema, and did not hold "{clipped(self.name)}" to it.\n{_SCHEMA_REMEDY}'
            )
        with self._lock:
            self._failed += "error" in choice and "too_long" not in choice
            self._answered += "error" not in choice
            if self._failed >= GIVE_UP_AFTER and not self._answered:
                remedy = (
                    "Check {request_fields}. To leave out a field that the server rejects, give it as None, as in "
                    "top_p=None."
                    if choice["error"].startswith(("status 400", "status 422"))
                    else "Check the server and {base_url}. For a slow or busy one, lower {concurrency} or raise "
                    "{timeout}."
                ).format_map(self._spelt)
                if "response_format" in body:
                    remedy += " If the server takes no JSON schema, let the model reply freely."
                raise InputError(
                    f"{self.base_url} answered none of the first {GIVE_UP_AFTER} requests: {choice['error']}\n{remedy}"
                )
        # The one token of `word_probabilities` may be blank, and still be scored.
        if self._cache and (reply_of(choice).status == "ok" or ("top_logprobs" in body and token_records(choice))):
            self._cache.put(key, choice)
        return choice

    def _request(self, body: dict[str, Any], without: Set[str] = frozenset()) -> dict[str, Any]:
        import openai

        without = self._unsupported | without
        renamed = {"max_tokens": "max_completion_tokens"} if "max_tokens" in without else {}
        sent = {renamed.get(key, key): value for key, value in body.items() if key in renamed or key not in without}
        if "top_logprobs" in sent and "many_logprobs" in without:
            sent["top_logprobs"] = _FEW_LOGPROBS
        fields = {key: value for key, value in self._fields.items() if value is not None}
        try:
            response = self._client.chat.completions.with_raw_response.create(**sent, extra_body=fields)
            data = response.http_response.content
            # A gateway may put its error, with the key in it, where the reply belongs.
            answer = json.loads(data.replace(self._key.encode(), b"[key]") if self._is_secret else data)
        except openai.APITimeoutError:
            return {"error": f"no answer in {self._timeout:g} s."}
        except openai.APIConnectionError:
            return {"error": "no connection."}
        except openai.APIStatusError as error:
            return self._after_error(body, sent, without, error)
        except ValueError:
            return {"error": "the response is not JSON."}
        choices = answer.get("choices") if isinstance(answer, dict) else None
        if isinstance(choices, list) and choices and isinstance(choices[0], dict) and not choices[0].get("error"):
            if choices[0].get("finish_reason") in ("error", "abort"):
                return {"error": "the server broke the reply off."}
            # Only now: an error that merely quotes the request names every setting.
            self._unsupported |= without
            self.served |= {answer["model"]} if isinstance(answer.get("model"), str) else set()
            # Without sampling, top_p changes nothing.
            is_greedy = sent.get("temperature") == 0
            ignored = [] if is_greedy else sorted(_SAMPLING & body.keys() - sent.keys())
            kept = {key: choices[0].get(key) for key in ("message", "finish_reason", "logprobs")} | {"ignored": ignored}
            # A gateway may say "stop", and keep its provider's own word beside that.
            return kept | _FILTERED if is_filtered(choices[0].get("native_finish_reason")) else kept
        if cause_of(200, answer) == "filtered":
            return _FILTERED
        self._require_schema_taken(sent, 200, answer)
        return {"error": f"the response holds no reply: {self._safe(str(answer))}"}

    def _after_error(self, body: dict[str, Any], sent: dict[str, Any], without: Set[str], error: Any) -> dict[str, Any]:
        status, whole = error.status_code, str(error.body)
        cause, said = cause_of(status, error.body), self._safe(message_of(error.body))
        if cause == "filtered":
            return _FILTERED
        if status == 400 and "model output limit was reached" in whole:
            return {"finish_reason": "length"}  # What OpenAI's reasoning models say in place of an empty reply.
        if cause == "too_long":
            return {"error": f"the prompt and its reply do not fit the model: {said}", "too_long": True}
        if cause == "no_credit":
            raise InputError(
                f"The account at {self.base_url} has no credit left ({status}): {said}\n"
                f"Add some. With {self._spelt['revision']}, a run that stops goes on from where it was."
            ) from None
        # OpenAI turns down a request for logprobs with 403.
        if status in (400, 403, 422) and not cause and (unwanted := _rejected_settings(sent, whole)):
            return self._request(body, without | unwanted)
        if not cause:
            self._require_schema_taken(sent, status, error.body)
        if cause == "bad_key" or status == 403:
            # What is said of a bad key may show a part of it.
            why = "." if cause else f": {said}"
            raise InputError(f"{self.base_url} turned the request away ({status}){why}\n{self._key_remedy}") from None
        if status in (404, 405):
            raise InputError(
                f'{self.base_url} does not serve "{clipped(self.name)}" ({status}): {said}\n'
                f"Check the model's name, and that {self._spelt['base_url']} ends as it should, usually in /v1."
            ) from None
        return {"error": f"status {status}: {said}"}

    def _require_schema_taken(self, sent: dict[str, Any], status: int, error: object) -> None:
        if "response_format" in sent and rejects_schema(status, error):
            said = self._safe(message_of(error))
            raise InputError(f"{self.base_url} rejects the JSON schema ({status}): {said}\n{_SCHEMA_REMEDY}") from None

    def takes_any_name(self) -> bool:
        """Whether the server answers for a model that it cannot have, as one that serves a single model does."""
        body = {"model": "seatrial-no-such-model", "messages": as_messages("Hello."), "max_tokens": 1}
        served = set(self.served)
        try:
            return "error" not in self._request(body)
        except InputError:
            return False
        finally:
            self.served = served

    def _safe(self, text: str) -> str:
        """Some servers quote the key, or the prompt, in their errors."""
        return private(clipped(" ".join((text.replace(self._key, "[key]") if self._key else text).split()), 200))


def default_cache_file() -> Path:
    return cache_home() / "replies.sqlite"


class ReplyCache:
    """Replies on disk, so that an interrupted or repeated run pays for none twice. Requests are stored as hashes.

    A cache that cannot be read or written only costs the requests again.
    """

    def __init__(self, file: Path, identity: object) -> None:
        self._file, self._identity = file, identity
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(mode=0o600)
        self._run(f"CREATE TABLE IF NOT EXISTS {_TABLE} (request TEXT PRIMARY KEY, reply TEXT)")

    def get(self, request: object) -> dict[str, Any] | None:
        found = self._run(f"SELECT reply FROM {_TABLE} WHERE request = ?", self._hash(request))
        return json.loads(found[0]) if found else None

    def put(self, request: object, reply: dict[str, Any]) -> None:
        self._run(f"INSERT OR REPLACE INTO {_TABLE} VALUES (?, ?)", self._hash(request), json.dumps(reply))

    def _hash(self, request: object) -> str:
        return hashlib.sha256(json.dumps([self._identity, request], sort_keys=True).encode()).hexdigest()

    def _run(self, statement: str, *values: str) -> Any:
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._file, timeout=30)) as database, database:
            return database.execute(statement, values).fetchone()
        return None


def _checked_fields(fields: Mapping[str, Any], template_options: Mapping[str, Any]) -> dict[str, Any]:
    optional = ("temperature", *_OPTIONAL)
    if own := [key for key in fields if key in _OWN_FIELDS and (fields[key] is not None or key not in optional)]:
        raise InputError(
            f"seatrial sets the request's {listing(own)} itself.\n"
            "Leave it out of the request fields, and use the method's own setting, such as its limit on reply tokens."
        )
    if template_options and "chat_template_kwargs" in fields:
        raise InputError("template options are sent as chat_template_kwargs.\nGive them in one of the two ways.")
    merged = dict(fields) | ({"chat_template_kwargs": dict(template_options)} if template_options else {})
    try:
        return dict(json.loads(json.dumps(merged, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InputError(f"a request field or template option is not JSON: {error}.\nGive plain values.") from error


def _no_ambient_headers() -> dict[str, Any]:
    """The client fills these from its other OPENAI_ variables. They may hold secrets, and go with its own key only."""
    from openai import Omit

    custom = (line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n"))
    names = ["OpenAI-Organization", "OpenAI-Project", *(name.strip() for name, colon, _ in custom if colon)]
    return {name: Omit() for name in names if name.lower() != "authorization"}


def _rejected_settings(sent: dict[str, Any], error: str) -> set[str]:
    """Servers differ in what they take, and name what they do not."""
    if sent.get("top_logprobs", 0) > _FEW_LOGPROBS and "top_logprobs" in error:
        return {"many_logprobs"}
    unwanted = {key for key in _OPTIONAL if key in sent and key in error.lower()}
    if "max_tokens" in sent and "'max_tokens'" in error and "max_completion_tokens" in error:
        unwanted.add("max_tokens")
    # One that is merely out of range is the user's to mend.
    if "temperature" in sent and re.search(r"temperature\W+(?:\w+ )?(?:not support|deprecated)", error):
        unwanted.add("temperature")
    return unwanted | {"top_logprobs"} if "logprobs" in unwanted else unwanted


def require_two_models(
    first: object, second: object, first_replies: Sequence[Reply], second_replies: Sequence[Reply]
) -> None:
    """Refuse a comparison in which no change could show."""
    if sign := sign_of_one_model(first, second, first_replies, second_replies):
        raise InputError(f"{sign}.\nServe each model at an address of its own, and give both addresses.")


def sign_of_one_model(
    first: object, second: object, first_replies: Sequence[Reply], second_replies: Sequence[Reply]
) -> str | None:
    """Why two endpoints are one model, if they are: a server with a single model often answers to any name.

    The replies are greedy ones to the same prompts.
    """
    if not (isinstance(first, Endpoint) and isinstance(second, Endpoint)) or _address(first) != _address(second):
        return None
    both = zip(first_replies, second_replies, strict=True)
    pairs = [(one, other) for one, other in both if one.text and other.text]
    alike = [(one.log_probability, other.log_probability) for one, other in pairs if one.text == other.text]
    scored = [abs(one - other) for one, other in alike if one is not None and other is not None]
    if first.name == second.name:
        sign = "the name is the same"
    elif not pairs or len(alike) < _ALIKE * len(pairs):
        return None
    elif first.served and first.served == second.served:
        sign = f'the server calls both "{clipped(min(first.served))}"'
    elif len(scored) == len(pairs) and not any(scored) and len({one for one, _ in alike}) > len(pairs) / 2:
        sign = "every reply and its probability are the same"
    elif not _are_told_apart(first, second) and (len(alike) == len(pairs) or first.served) and first.takes_any_name():
        sign = "the server answers to any name, and the replies are alike"
    else:
        return None
    return f'"{clipped(first.name)}" and "{clipped(second.name)}" at {first.base_url} are one model: {sign}'


def _are_told_apart(first: Endpoint, second: Endpoint) -> bool:
    """Whether the server names each model in words of its own, and does not merely repeat the request's."""
    return all(each.served and each.served != {each.name} for each in (first, second))


def _address(model: Endpoint) -> tuple[object, ...]:
    scheme, host, port = origin_of(model.base_url)
    host = (host or "").rstrip(".")
    return scheme, "localhost" if host in _THIS_MACHINE else host, port, *model.base_url.rstrip("/").split("/")[3:]
