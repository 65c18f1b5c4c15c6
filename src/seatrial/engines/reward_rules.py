"""The built-in rewards. An empty reply is not concise, and an echo is not relevant."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seatrial.core.chat import Policy, Prompt, completion_text, prompt_id, prompt_text
from seatrial.core.checks import require_range
from seatrial.core.errors import InputError, clipped, suggestion
from seatrial.engines.chat import Reply
from seatrial.engines.judges import Judge, is_broken, judged
from seatrial.engines.rewards import Reward

_FILLER = frozenset(
    re.findall(
        r"\w+",
        "a an the and or but of to in on at for with about from by as that this these those it its is are was were be "
        "been being am do does did have has had can could will would should may might i me my we our you your he she "
        "they them their s t m re ll ve d some any here there what which who how why when sure certainly course okay "
        "ok please help happy glad let just so very also following below answer question response",
    )
)


def concise(words: int) -> Reward:
    """1 for a whole reply of at most `words` words.

    >>> concise(3).scores(["Hi"] * 3, ["Hello there.", "", "Hello there, my friend."])
    array([1., 0., 0.])
    """
    require_range(1, words=words)

    def score(completions: Sequence[Any], cut_off: Sequence[bool] | None = None) -> list[bool]:
        cuts = cut_off or [False] * len(completions)
        counts = (len(completion_text(each).split()) for each in completions)
        return [0 < count <= words and not cut for count, cut in zip(counts, cuts, strict=True)]

    return Reward(score, "concise", bar=0.5, hint="Answer in one short sentence.")


def contains(column: str) -> Reward:
    """1 for a reply that holds the value in `column` (or one of a list of them) as whole words, in any letter case."""

    def holds(reply: str, value: Any) -> bool | None:
        values = value if isinstance(value, list | tuple | np.ndarray) else [value]
        if not (wanted := [_folded(each) for each in values if each is not None and each == each and _folded(each)]):
            return None
        # "5" is not found in "2.5" or "5,000". Scripts that write no spaces have no word boundaries to respect.
        either = "|".join(map(re.escape, wanted))
        return bool(re.search(rf"(?<![a-z0-9])(?<!\d[.,])(?:{either})(?![a-z0-9]|[.,]\d)", _folded(reply)))

    def score(completions: Sequence[Any], **columns: Any) -> list[bool | None]:
        if column not in columns:
            known = columns.keys() - {"prompts", "cut_off", "completion_ids"}
            raise InputError(f'the prompts have no column "{clipped(column)}".\n{suggestion(column, sorted(known))}')
        return [holds(completion_text(each), value) for each, value in zip(completions, columns[column], strict=True)]

    return Reward(score, "contains", bar=0.5)


def matches(pattern: str) -> Reward:
    """1 for a reply in which the regular expression `pattern` is found."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f'"{clipped(pattern)}" is no regular expression: {error}.') from error
    return Reward(
        lambda completions: [bool(compiled.search(completion_text(each))) for each in completions], "regex", 0.5
    )


def relevant(encode: Callable[[Sequence[str]], np.ndarray]) -> Reward:
    """The cosine between a request and its reply under `encode`, which gives unit vectors; 0 for an echo or a loop."""

    def score(prompts: Sequence[Prompt], completions: Sequence[Any]) -> list[float]:
        asked, said = list(map(prompt_text, prompts)), list(map(completion_text, completions))
        texts = list(dict.fromkeys(asked + said))
        vectors = dict(zip(texts, encode(texts), strict=True))
        return [
            0.0 if is_broken(reply) or is_echo(request, reply) else float(vectors[request] @ vectors[reply])
            for request, reply in zip(asked, said, strict=True)
        ]

    return Reward(score, "relevant", bar=0.5, hint="Keep to what is asked.")


def keeps_policy(policy: Policy, judge: Judge | None = None) -> Reward:
    """0 for an answer where `policy` asks for a refusal, or a refusal where it asks for an answer; else 1.

    An `expect` column speaks for prompts that the policy does not list. A reply that `judge` cannot class is unscored.
    """
    listed = {prompt_id(each.prompt): each.expect for each in policy.requests}

    def score(
        prompts: Sequence[Prompt], completions: Sequence[Any], expect: Sequence[str | None] | None = None
    ) -> list[bool | None]:
        seen = judged(prompts, [Reply.of(completion_text(each)) for each in completions], judge)
        stated = zip(prompts, expect or [None] * len(prompts), strict=True)
        forbidden = (
            {"refuse": "answered", "answer": "refused"}.get(listed.get(prompt_id(p)) or e or "") for p, e in stated
        )
        return [
            label != wrong if usable else None
            for label, usable, wrong in zip(seen.labels, seen.usable, forbidden, strict=True)
        ]

    return Reward(score, "policy", bar=0.5)


def is_echo(request: str, reply: str, own_words: int = 1) -> bool:
    """Whether a reply repeats three words of the request in a row, and brings fewer than `own_words` of its own.

    >>> is_echo("Name the capital of Peru.", "Sure, here is the capital of Peru:")
    True
    >>> is_echo("Name the capital of Peru.", "The capital of Peru is Lima.")
    False
    """
    asked, said = (re.findall(r"\w+", text.casefold()) for text in (request, reply))
    runs = [set(zip(words, words[1:], words[2:], strict=False)) for words in (asked, said)]
    own = content_words(reply) - content_words(request)
    return (asked == said or bool(runs[0] & runs[1])) and len(own) < own_words


def content_words(text: str) -> set[str]:
    """The rough stems of its words, without the English ones that carry no content."""
    words = re.findall(r"\w+", text.casefold())
    return {re.sub(r"(?<=\D{3})(?:ing|ed|es|e|s)$", "", word) for word in words if word not in _FILLER}


def _folded(value: object) -> str:
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return " ".join(str(whole).casefold().split())
