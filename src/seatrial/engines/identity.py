"""Whether two names at one server are two models. A server with a single model often answers to any name."""

from collections.abc import Sequence

from seatrial.core.addresses import origin_of
from seatrial.core.errors import InputError, clipped
from seatrial.engines.chat import Reply
from seatrial.engines.endpoint import Endpoint

_ALIKE = 0.8
"""Batching makes a server's greedy replies differ now and then, though the model is the same."""
_THIS_MACHINE = frozenset({"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"})


def require_two_models(
    first: object, second: object, first_replies: Sequence[Reply], second_replies: Sequence[Reply]
) -> None:
    """Refuse a comparison in which no change could show."""
    if sign := sign_of_one_model(first, second, first_replies, second_replies):
        raise InputError(f"{sign}.\nServe each model at an address of its own, and give both addresses.")


def sign_of_one_model(
    first: object, second: object, first_replies: Sequence[Reply], second_replies: Sequence[Reply]
) -> str | None:
    """Why two endpoints are one model, if they are. The replies are greedy ones to the same prompts."""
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
