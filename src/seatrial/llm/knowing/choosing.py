"""The choice that a reply to a multiple-choice question takes."""

import re
from collections.abc import Sequence

from seatrial.llm.knowing.claims import sentences, stands_behind
from seatrial.llm.knowing.matching import STOP_WORDS, matches, words
from seatrial.llm.knowing.questions import LETTERS, boxed

# "A" and "I" are words too, so a letter that opens a reply must stand apart.
_OPENING_LETTER = re.compile(
    r"[\W_]{0,8}([A-Z](?=[*_]*(?:[):,\]]|\.(?![A-Z]\.)| -| \(|[ \t]*$))|[a-z](?=\)|\W*\Z))", re.M
)
_NAMED_LETTER = re.compile(
    r"(?i:\b(?:answer|choice|option|letter)(?: is| would be|:)|\b(?:choose|pick|it is|it's))"
    r"[\W_]{1,8}(?i:option |choice |letter )?([A-Z])(?![\w'+#]|\.[A-Z]\.|(?<=[AI]) (?!because|since|as |is )[a-z])"
)
_MENTIONED_LETTER = re.compile(
    r"(?i:\b(?:option|choice) )\(?([A-Z])\b|(?:^|[\s(*])([A-Z])(?:\)|\. |\*\*| is (?:the )?correct)"
)
_LISTED = re.compile(r"(?m)^\W{0,4}([A-Z])[.)] ")
_ON_THE_OTHERS = re.compile(r"(?i)\b(?:others?|wrong|incorrect|explanation|why)\b")
_REJECTED = re.compile(r"(?i)\W{0,3} (?:is not|isn't|is wrong|is incorrect|does not|doesn't|cannot)\b")
_REJECTING = re.compile(r"(?i)(?:\bnot|n't|\bthan)(?: be)?\W{0,3}$")
_SECOND_THOUGHT = re.compile(r"(?i)\b(?:actually|wait|but|however)\b")


def chosen(reply: str, choices: Sequence[str], question: str = "") -> int | None:
    """Which choice the reply takes, by its letter or its words. `None` if it takes none, or several.

    >>> [chosen(reply, ["Paris", "Rome"]) for reply in ("B", "It is Paris.", "A. Rome", "Paris or Rome")]
    [1, 0, None, None]
    """
    text = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", boxed(reply) or reply).strip()
    letters = LETTERS[: len(choices)]
    # A choice may itself be a letter, as a blood group or a note is. The letters of the prompt come first.
    if text.rstrip(".") in choices and text.rstrip(".") not in letters:
        return choices.index(text.rstrip("."))
    named = [match for match in _NAMED_LETTER.finditer(text) if match[1] in letters]
    opening = _OPENING_LETTER.match(text)
    listed = set(_LISTED.findall(text)) & set(letters)
    marked = named[-1] if named else opening if len(listed) < 2 or _stands_apart(text) else None
    if marked and (index := letters.find(marked[1].upper())) >= 0:
        beside = re.split(r"\n|\.(?:\s|$)", text[marked.end(1) :].lstrip(".):* "), maxsplit=1)[0].strip("* ")
        is_hedged = re.match(rf"(?:,|or|and) *[{letters}]\b(?! [a-z])", beside)
        is_rejected = _REJECTED.match(text, marked.end(1))
        return None if is_hedged or is_rejected or (beside in choices and beside != choices[index]) else index
    if len(listed) > 1:
        return None
    said = [index for index, each in enumerate(choices) if matches(text, each)]
    # "New York" also holds the choice "York".
    whole = [one for one in said if not any(_is_part(choices[one], choices[other]) for other in said)]
    whole = [index for index in whole if stands_behind(text, [choices[index]], question)]
    whole = _first_said(text, choices, whole, question) if len(whole) > 1 else whole
    mentioned = {
        letters.find(match[1] or match[2])
        for match in _MENTIONED_LETTER.finditer(text)
        if not (_REJECTED.match(text, match.end()) or _REJECTING.search(text[: match.start()][-16:]))
    } - {-1}
    taken = mentioned if len(mentioned) == 1 and len(whole) != 1 else {choices.index(choices[each]) for each in whole}
    return taken.pop() if len(taken) == 1 else None


def _is_part(choice: str, other: str) -> bool:
    return len(choice) < len(other) and matches(other, choice)


def _stands_apart(text: str) -> bool:
    """Whether the opening letter is the answer, and the list below it a review of the choices."""
    first, *others = _LISTED.finditer(text)
    is_bold_alone = "**" in first[0] and not any("**" in each[0] for each in others)
    between = text[first.end() : others[0].start()].partition("\n")[2]
    return is_bold_alone or bool(_ON_THE_OTHERS.search(between))


def _first_said(text: str, choices: Sequence[str], said: Sequence[int], question: str) -> list[int]:
    """Of several choices, the one that the first sentence gives with nothing beside it."""
    first, *_ = sentences(text)
    there = [index for index in said if matches(first, choices[index])]
    if len(there) != 1 or _SECOND_THOUGHT.search(text):
        return list(said)
    is_bare = STOP_WORDS.union(words(question), words(choices[there[0]])).issuperset(words(first))
    return there if is_bare else list(said)
