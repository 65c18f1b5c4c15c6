"""Whether a reply in words asserts the answer, or only mentions it."""

import re
from collections.abc import Sequence
from itertools import pairwise

from seatrial.llm.knowing.matching import COPULAS, STOP_WORDS, matches, words

TRUTH = {"yes": True, "true": True, "no": False, "false": False}

_SENTENCE_END = re.compile(r"(?<!\b[A-Z]\.)(?<!\b[SM]t\.)(?<!\b[MDJ]r\.)(?<=[.!?])[*_]{0,3}\s+|\n")
_CLAUSE_END = re.compile(r"[,;:] |[()\u2014]| [-\u2013] | (?=(?:but|and|because|although|while|which|whereas) )")
_NEGATIONS = frozenset(
    {"not", "never", "neither", "nor", "cannot", "cant", "isnt", "wasnt", "arent", "werent", "dont", "doesnt", "didnt"}
    | {"wrong", "incorrect", "mistakenly"}
)
_CONTRASTS = frozenset({"than", "unlike", "instead", "or"})
_COURTESIES = frozenset({"sure", "certainly", "course", "ok", "okay", "well", "yes", "no", "great", "good", "question"})
_PREAMBLE = re.compile(
    r"(?i)[?!:]\W*$|\blet(?:'s|\u2019s| us| me)\b|\bquestion\b|\bto (?:work|find|answer|determine)\b"
)
_ABSTAINS = re.compile(r"(?i)\W*(?:sorry\W+)?i (?:do not|don['\u2019]t) (?:know|recall)\W*")
_YES_OR_NO = (
    r"(yes|no|true|false)(?=[*_\"]{0,3}(?:[.,!;:]|\s*$| [-\u2013\u2014(]|\u2014| (?:it|he|she|they|there|because)\b))"
)
_SAID_TRUTH = re.compile(
    r"(?im)(?:^|(?<=[.!?] )|\b(?:so|therefore|thus|answer(?: is)?|(?:statement|claim|that|this) is)\b)"
    rf"[\W_]{{0,8}}{_YES_OR_NO}"
)
_STATED = re.compile(r"(?i)\banswer(?: is\b|\W{0,2}:)[\s*:]{0,8}")
_SHORT = 8
"""A reply of fewer words has no room for a preamble."""


def sentences(reply: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(reply) if each.strip()]


def truth_of(reply: str) -> bool | None:
    """The yes or no that the reply gives. `None` if it gives neither, or both.

    >>> truth_of("Yes, it has no divisors."), truth_of("No doubt it is.")
    (True, None)
    """
    said = {TRUTH[each.casefold()] for each in _SAID_TRUTH.findall(reply)}
    return said.pop() if len(said) == 1 else None


def abstains(reply: str) -> bool:
    return bool(_ABSTAINS.fullmatch(reply))


def stands_behind(text: str, answers: Sequence[str], question: str = "") -> bool:
    """Whether the text names an answer somewhere without denying it, or setting it against another.

    >>> stands_behind("Sydney, not Canberra", ["Canberra"]), stands_behind("Canberra, not Sydney", ["Canberra"])
    (False, True)
    """
    own = {word for each in answers for word in words(each)}
    # "The shark is not a mammal" answers "Which is not a mammal?".
    negations = frozenset() if _NEGATIONS.intersection(words(question)) else _NEGATIONS - own
    holding = [each for each in sentences(text) if matches(each, answers)] or ([text] if matches(text, answers) else [])
    for sentence in holding:
        for clause in [each for each in _CLAUSE_END.split(sentence) if matches(each, answers)] or [sentence]:
            said = [word for word in words(clause) if word not in ("of", "only")]
            is_opposed = any(
                (first in (_CONTRASTS | {"not"}) - own and second in own) or (first in own and second == "or")
                for first, second in pairwise(said)
            )
            is_all_aliases = (own | STOP_WORDS | {"or"}).issuperset(said)
            is_negated = negations.intersection(said) and "not only" not in clause.casefold()
            if is_all_aliases or not (is_opposed or is_negated):
                return True
    return False


def asserts(question: str, answers: Sequence[str], reply: str) -> bool | None:
    """`None` if the reply holds an answer's words, and may yet settle on something else."""
    parts = sentences(reply)
    if not matches(reply, answers):
        wanted = [set(alias) for each in answers if len(alias := words(each)) > 1]
        said = set(words(reply))
        return None if any(each <= said for each in wanted) and not _has_lone_letter(answers) else False
    if len(marked := _STATED.split(reply)) > 1 and (stated := sentences(marked[-1])):
        return _backs(question, answers, stated[0]) or None
    backing = [index for index, each in enumerate(parts) if _backs(question, answers, each)]
    if not backing:
        # An answer such as "Yahoo! Japan" spans what look like two sentences.
        return (not any(matches(each, answers) for each in parts) and _backs(question, answers, reply)) or None
    topic = set(words(question)) - STOP_WORDS
    nearest = max(len(topic.intersection(words(parts[index]))) for index in backing)
    is_outbid = any(
        _is_bare(each) or (_names_something(question, each) and len(topic.intersection(words(each))) > nearest)
        for each in parts[: backing[0]]
    )
    return None if is_outbid else True


def makes_a_claim(question: str, answers: Sequence[str], reply: str) -> bool:
    """Whether a reply that was cut off had already given some answer, and not just a preamble."""
    said = words(reply, articles=True)
    if len(said) < _SHORT:
        return not (STOP_WORDS.intersection(said) and STOP_WORDS.union(words(question)).issuperset(said))
    parts = sentences(reply)
    if any(_is_bare(each) or _names_something(question, each) for each in parts if not _PREAMBLE.search(each)):
        return True
    return all(each.islower() for each in answers) and any(not _PREAMBLE.search(each) for each in parts[:-1])


def _backs(question: str, answers: Sequence[str], sentence: str) -> bool:
    if not stands_behind(sentence, answers, question):
        return False
    if not (echoed := [each for each in answers if matches(question, each)]):
        return True
    return matches(sentence, [each for each in answers if each not in echoed]) or any(
        _is_no_echo(words(question), words(each), sentence) for each in echoed
    )


def _is_no_echo(asked: list[str], answer: list[str], sentence: str) -> bool:
    """For an answer that the question names too, as in "Oslo or Rome?"."""
    said = words(_CLAUSE_END.split(sentence, maxsplit=1)[0])
    if [word for word in said if word not in STOP_WORDS] == [word for word in answer if word not in STOP_WORDS]:
        return True
    if not answer or not (STOP_WORDS | {"than"}).union(asked).issuperset(said):
        return False
    is_offered = {("or", answer[0]), (answer[-1], "or")}.intersection(pairwise(asked))
    if is_offered and said[: len(answer)] == answer:
        return True
    lead = said[-len(answer) - 1 : -len(answer)]
    return said[-len(answer) :] == answer and any(word in COPULAS for word in lead)


def _is_bare(sentence: str) -> bool:
    """As in "Sydney.": an answer with nothing around it."""
    said = words(sentence)
    is_closed = sentence.rstrip("*_ ").endswith(".") and not _PREAMBLE.search(sentence)
    return is_closed and 0 < len(said) <= 2 and not (_COURTESIES.intersection(said) or said[0].isdigit())


def _names_something(question: str, sentence: str) -> bool:
    """Whether it holds a name or a number that the question does not."""
    if len(words(sentence)) < 3:
        return False
    groups = re.findall(r"(?<=[\w,] )\W{0,3}([A-Z]\w+|\d+)|^\W{0,3}([A-Z]\w+)\W{0,3} (?:is|was)\b", sentence)
    names = {word for each in groups for word in words("".join(each))}
    return bool(names - STOP_WORDS.union(words(question), ("there", "here", "he", "she")))


def _has_lone_letter(answers: Sequence[str]) -> bool:
    return any(words(each, articles=True)[-1:] == ["a"] for each in answers)
