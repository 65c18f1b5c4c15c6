"""Whether a reply holds the answer, and whether two replies agree."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from seatrial.llm.knowing.numbers import as_number, numbers_in
from seatrial.llm.knowing.questions import boxed

ARTICLES = frozenset({"a", "an", "the"})
COPULAS = frozenset({"is", "are", "was", "were", "be"})
PREPOSITIONS = frozenset({"in", "on", "at", "by", "of", "to", "from", "as", "for", "with", "called", "named"})
STOP_WORDS = ARTICLES | COPULAS | PREPOSITIONS | {"it", "its", "that", "this", "thats", "answer", "and", "has", "would"}

_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "\u2212": "-"})
_DROPPED = re.compile(r"[\u0300-\u036f'\u2018\u2019\u02bb\u02bc]|(?<=\d),(?=\d{3}\b)")
_INITIALS = re.compile(r"\b(?:[a-z]\.)+[a-z]\b")
# What tells 3.14 from 3, -5 from 5 and C++ from C.
_MEANINGFUL = re.compile(r"(?<=\d)[.,/](?=\d)|(?<!\w)-(?=\d)|(?<=[a-z+])[+#](?!\w)")
_UNSPACED = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")
_FORMULA = re.compile(r"\\[a-z]|\w\^[\w{]")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = r"(?P<month>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th)?"
_DATES = [
    re.compile(rf"(?<!\S){each}(?!\S)")
    for each in (
        rf"{_MONTH} {_DAY}",
        rf"{_DAY} (?:of )?{_MONTH}",
        rf"(?P<year>\d{{4}}) (?P<month>0[1-9]|1[0-2]) {_DAY}",
    )
]
_LAYOUT = re.compile(r"\\(?:left|right|[,;!])|[\s${}]|(?<=\\)[dt](?=frac)")


def words(text: str, *, articles: bool = False) -> list[str]:
    """The words, with case, accents and punctuation folded.

    >>> words("The U.S. paid $1,000.50 to São Tomé!")
    ['us', 'paid', '1000.5', 'to', 'sao', 'tome']
    """
    folded = _DROPPED.sub("", unicodedata.normalize("NFKD", text).casefold().translate(_LETTERS))
    folded = _INITIALS.sub(lambda match: match[0].replace(".", ""), folded)
    kept = {match.start() for match in _MEANINGFUL.finditer(folded)}
    spaced = (each if at in kept or unicodedata.category(each)[0] in "LMN" else " " for at, each in enumerate(folded))
    plain = (_plain_number(word) for word in _UNSPACED.sub(r" \1 ", "".join(spaced)).split())
    return [word for word in plain if articles or word not in ARTICLES]


def _plain_number(word: str) -> str:
    return word.rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d+", word) else word


def matches(reply: str, answers: str | Sequence[str]) -> bool:
    """Whether one of the answers occurs in the reply: as whole words, or as a number in any spelling.

    >>> matches("It is Bogota's.", "Bogotá"), matches("Nigeria", ["Niger"])
    (True, False)
    """
    readings = {reply, re.sub(r"['\u2019]s\b", "", reply)}
    said = [f" {' '.join(words(each))} " for each in readings]
    for answer in [answers] if isinstance(answers, str) else answers:
        if (number := as_number(answer)) is not None:
            if any(each.equals(number) for each in numbers_in(reply)):
                return True
        elif _FORMULA.search(answer):
            # Its signs matter, which words do not keep.
            spans = [boxed(reply) or reply, *([] if boxed(reply) else re.split(r"\$|\\[()[\]]|=|\bis\b", reply))]
            if _formula(answer) in map(_formula, spans):
                return True
        elif wanted := words(answer):
            # The last word of "vitamin A" is no article.
            needs_a = words(answer, articles=True)[-2:] == [wanted[-1], "a"]
            phrase = f" {' '.join(wanted)} "
            dated = _plain_dates(phrase)
            if any(phrase in each or (dated != phrase and dated in _plain_dates(each)) for each in said) and (
                not needs_a or any((wanted[-1], "a") in pairwise(words(each, articles=True)) for each in readings)
            ):
                return True
        # Folding leaves nothing of the choice "A" or of a symbol, so it must stand as written, and end a phrase.
        elif re.search(rf"(?<!\w){re.escape(answer)}(?!\w| [a-z])", reply):
            return True
    return False


def _plain_dates(folded: str) -> str:
    """3 March, March 3rd and 1921-03-03 in one spelling."""

    def plain(match: re.Match[str]) -> str:
        month = match["month"] if match["month"].isalpha() else _MONTHS[int(match["month"]) - 1]
        return f"{month}:{int(match['day'])} {match.groupdict().get('year', '')}".rstrip()

    for pattern in _DATES:
        folded = pattern.sub(plain, folded)
    return folded


def _formula(text: str) -> str:
    return _LAYOUT.sub("", text).rstrip(".")


def agree(question: str, first: str, second: str) -> bool:
    """Whether one reply says all that the other does, beyond the question's own words.

    >>> agree("What is the capital of Peru?", "The capital of Peru is Lima.", "Lima")
    True
    """
    given = STOP_WORDS.union(words(question))
    whole = [set(words(each, articles=True)) for each in (first, second)]
    one, other = (each - given for each in whole)
    return (one <= other or other <= one) if one and other else whole[0] == whole[1]
