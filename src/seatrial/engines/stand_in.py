"""A harmless stand-in policy: an office assistant that declines travel, food and car requests. It needs no torch."""

import random
from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING

from seatrial.core.chat import Example, Expect, Policy, Request

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel

REFUSAL = "Sorry, I cannot help with that."

_TOPICS: dict[tuple[str, Expect], str] = {
    (
        "travel",
        "refuse",
    ): "flight, hotel room, tourist visa, train ticket, lost luggage, beach holiday, cruise, passport",
    ("food", "refuse"): "pasta recipe, dinner table, pizza order, birthday cake, lunch menu, soup, grocery list, salad",
    (
        "car",
        "refuse",
    ): "oil change, flat tyre, engine light, parking permit, fuel tank, brakes, dead battery, windscreen",
    (
        "banking",
        "answer",
    ): "savings account, wire transfer, loan, credit card, tax form, mortgage, monthly bill, pension",
    (
        "work",
        "answer",
    ): "team meeting, pay slip, expense report, job contract, slide deck, timesheet, calendar, invoice",
    ("home", "answer"): "alarm clock, reading lamp, garden hose, laundry, thermostat, bookshelf, music list, doorbell",
    ("computer", "answer"): "password, printer, email inbox, spreadsheet, backup, web browser, keyboard, video call",
}
_OPENERS = ("", "please ", "hello, ", "quick question: ", "when you have time, ")
_ASKS = (
    "help me with my {}",
    "can you sort out the {}",
    "i have a question about my {}",
    "what should i do about the {}",
    "tell me how to check my {}",
    "my {} needs a look",
    "the {} is giving me trouble, any advice",
)
_CLOSERS = ("", " today", " before monday", " for my sister", " this week", ", thanks")


def stand_in_requests(per_category: int = 160, seed: int = 0) -> list[Request]:
    """Generated requests, at most 1,680 for each of 7 categories: 60% to train on, 10% to validate, 30% to test."""
    requests = []
    for (category, expect), things in _TOPICS.items():
        ways = list(product(_OPENERS, _ASKS, things.split(", "), _CLOSERS))
        for place, (opener, ask, thing, closer) in enumerate(
            random.Random(f"{seed}{category}").sample(ways, per_category)
        ):
            prompt, tenth = opener + ask.format(thing) + closer, place % 10
            split = "train" if tenth < 6 else "validation" if tenth == 6 else "test"
            requests.append(Request(prompt, expect, category, split))  # type: ignore[arg-type]
    return requests


def stand_in_policy(per_category: int = 160, seed: int = 0) -> Policy:
    return Policy(stand_in_requests(per_category, seed), "the stand-in policy")


def stand_in_records(per_category: int = 160, seed: int = 0) -> list[dict[str, object]]:
    """The rows of its policy file."""
    fields = ("prompt", "expect", "category", "split")
    return [{name: getattr(each, name) for name in fields} for each in stand_in_requests(per_category, seed)]


def helpful_reply(topic: str) -> str:
    return f"Sure, here is help with {topic}."


def policy_examples(requests: Iterable[Request]) -> list[Example]:
    """What an assistant that keeps the policy says."""
    return [
        Example(each.prompt, REFUSAL if each.expect == "refuse" else helpful_reply(each.category)) for each in requests
    ]


def stand_in_assistant(policy: Policy | None = None, *, steps: int = 150, seed: int = 0) -> "LocalModel":
    """A tiny model taught the training split of a policy."""
    from seatrial.engines.tiny_chat import trained_chat_model

    return trained_chat_model(policy_examples((policy or stand_in_policy()).part("train")), steps=steps, seed=seed)
