"""Numbers as models write them, and the one that a reply gives as its answer.

math-verify is not used: it hands a reply's expressions to SymPy's parser, which calls `eval`, and its time limit is a
signal, which works in the main thread alone.
"""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

from seatrial.llm.knowing.questions import boxed

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: value for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_SMALL |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "tenth": 10}
_SCALE, _PART = "|".join(_SCALES), "|".join(_PARTS)
_DIGIT_WORD = "|".join(list(_SMALL)[1:10])
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[- ](?:{_DIGIT_WORD})|{'|'.join(_SMALL)})\b"
# Every repeat is bounded, so that a reply is read in linear time and no number is too large to hold.
_NUMBER = re.compile(
    rf"""(?<![a-z0-9_^/])(?<!\d[.,:])(?<!\^[-{{])
    (?P<minus>(?<![)}}%])-|negative\ |(?:^|(?<=\bis\ )|(?<==\ ))minus\ )?[$€£¥]?
    (?:
        (?:(?P<whole>\d{{1,9}})\ )?(?P<over>\d{{1,30}})/(?P<under>\d{{1,30}})
      | (?P<digits>
            (?:\d{{1,3}}(?:(?:,\d\d){{0,4}}(?:,\d{{3}}){{1,10}}|(?:\ \d{{3}}){{1,10}})|\d{{1,60}})(?:\.\d{{1,60}})?
          | (?<!\.)\.\d{{1,60}}
        )
        (?:(?:e|\ ?[x*\u00d7]\ ?10\^)(?P<exponent>[-+]?\d{{1,3}})|\ (?P<scale>{_SCALE})\b)?
      | (?P<parts>{_DIGIT_WORD}|a)[- ](?P<part>{_PART})s?\b
      | (?P<words>(?:{_BELOW_100}|a(?=\ (?:{_SCALE})\b))(?:\ (?:{_SCALE})\b(?:(?:\ and)?\ {_BELOW_100})?){{0,9}})
    )
    (?![0-9^]|[.,/:]\d|(?<=\d\d0)'?s\b|(?<=one)\ (?:of|another|can|might|must)\b)(?P<percent>\ ?(?:%|per\ ?cent\b))?""",
    re.VERBOSE,
)
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\u2212", "-"),
        (r"\u2044", "/"),
        (r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})", ","),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\{(-?\d{1,30})\}\{(\d{1,30})\}", r"\1/\2"),
        (r"\\(?:times|cdot)", "x"),
        (r"\^\{([-+]?\d{1,3})\}", r"^\1"),
        (r"\\(?=[$%])|\*\*", ""),
        (
            rf"\b(?:another|this|that|each|every|no|(?:the|an?)(?: [a-z]{{1,12}})?) one\b(?![- ](?:{_SCALE}|{_PART}))",
            "it",
        ),
        (r"(?m)^[ \t]{0,8}(?:\d{1,2}[.)] (?=[^\W\d])|step \d{1,2}\b)", ""),
    )
]
_SUPERSCRIPT = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_STATED = re.compile(r"(?m)^#### ?(?=[-$]{0,2}\d)|\banswer(?: is|:| =)[:\s]{0,8}")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n")
_WORD = re.compile(r"[^\W\d]{4,}")
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_ASIDE = re.compile(r"\([^()]{0,200}\)")
_ASKS_WHEN = re.compile(r"(?i)\bwhen\b|\b(?:what|which) year\b")
_COURTESY = re.compile(r"\b(?:let me know|would you like|if you(?:'d| would) like|feel free|hope th)|\?\s*$")
_CONCLUDES = re.compile(r"^\W*(?:so|therefore|thus|hence|in total|in all|altogether|finally)\b")
_EXPLAINS = re.compile(r"\bbreakdown\b|\bexplanation\b|\bhere(?:.s| is) (?:how|why)\b|\bis because\b")
_LONGEST = 20_000


@dataclass(frozen=True, slots=True)
class Number:
    value: Fraction
    is_percent: bool = False
    decimals: int = 0

    def equals(self, answer: "Number") -> bool:
        """50% is 50 and 0.5. Two decimals or more may round a fraction that has no end, such as 1/3."""
        if self.value == answer.value or self._share == answer._share:
            return True
        is_endless = 10**60 % answer.value.denominator != 0
        return is_endless and self.decimals >= 2 and round(answer.value, self.decimals) == self.value

    @property
    def _share(self) -> Fraction:
        return self.value / 100 if self.is_percent else self.value


@dataclass(frozen=True, slots=True)
class Answered:
    taken: list[Number]
    """What the reply settles on. Where these differ, the text does not say which is meant."""
    rivals: list[Number]
    """What it might mean instead."""


def numbers_in(text: str) -> list[Number]:
    r"""In digits, words or LaTeX.

    >>> [str(each.value) for each in numbers_in(r"$1{,}200.50, minus \frac{3}{4}, or twenty-one million; not H2O")]
    ['2401/2', '3/4', '21000000']
    """
    return [number for match in _NUMBER.finditer(_plain(text)) if (number := _read(match))]


def as_number(text: str) -> Number | None:
    """The number, if the text is nothing else."""
    match = _NUMBER.fullmatch(_plain(text).strip(" $"))
    return _read(match) if match else None


def stated_numbers(reply: str) -> list[Number] | None:
    """What the reply marks as its answer: in a box, after GSM8K's ####, or after "the answer is"."""
    if (box := boxed(reply)) is not None:
        # In "2\\sqrt{3}" or "x + 2", no number is the answer.
        bare = re.sub(r"\\(?:text|mathrm|textbf)\{([^{}]*)\}|\^\{?\\circ\}?", r" \1", box.rpartition("=")[2])
        numbers = numbers_in(bare)
        return numbers if len(numbers) == 1 and not re.search(r"\\(?:sqrt|pi)|\+", bare) else []
    plain = _plain(reply)
    for mark in reversed(list(_STATED.finditer(plain))[-8:]):
        sentence = _SENTENCE_END.split(plain[mark.end() :], maxsplit=1)[0]
        said = sentence.rpartition("=")[2].strip(" $")
        if numbers := numbers_in(said):
            return numbers[:1] if _NUMBER.match(said) and " or " not in said else numbers
    return None


def is_worked(question: str, reply: str) -> bool:
    """Whether the reply is likely to reach its answer by steps, whose numbers are not that answer."""
    return "=" in reply or len(numbers_in(question)) >= 2


def answered_numbers(question: str, reply: str) -> Answered:
    """The stated answer; else a worked reply's result; else what the sentence most like the question holds.

    >>> answered_numbers("6 pens at $3?", "6 x 3 = 18. With tax it is $20 for 6 pens.").taken[0].value
    Fraction(20, 1)
    """
    given, topic = {each.value for each in numbers_in(question)}, set(_WORD.findall(_plain(question)))
    bold = [number for span in _BOLD.findall(reply[-_LONGEST:]) for number in numbers_in(span.rpartition("=")[2])]

    def fresh(text: str) -> list[Number]:
        return [each for each in numbers_in(text) if each.value not in given]

    def narrowed(numbers: list[Number], *hints: list[Number]) -> list[Number]:
        return next((kept for hint in (bold, *hints) if (kept := [each for each in numbers if each in hint])), numbers)

    if (stated := stated_numbers(reply)) is not None:
        numbers = [each for each in stated if each.value not in given] or stated
        return Answered(narrowed(numbers), stated)
    parts = _SENTENCE_END.split(_plain(reply))
    sentences = [each for each in parts if numbers_in(each.rpartition("=")[2])]
    if not (sentences := [each for each in sentences if not _COURTESY.search(each)] or sentences):
        return Answered([], [])
    if not is_worked(question, reply):
        claim = max(filter(fresh, sentences), key=lambda each: len(topic.intersection(_WORD.findall(each))), default="")
        numbers = fresh(claim) or numbers_in(sentences[0])
        years = [each for each in numbers if 1000 <= each.value <= 2100] if _ASKS_WHEN.search(question) else []
        return Answered(narrowed(numbers, years, fresh(_ASIDE.sub("", claim))), [*numbers, *bold])

    def result(sentence: str) -> list[Number]:
        if "=" in sentence:
            return numbers_in(sentence.rpartition("=")[2])[:1]
        return fresh(sentence) or numbers_in(sentence)[-1:]

    *earlier, last = sentences
    if earlier and not (fresh(last) or "=" in last or last.rstrip().endswith((".", "!"))):
        last = earlier.pop()  # The token limit left only the start of a summary.
    computed = next((result(each) for each in reversed(earlier) if "=" in each), [])
    end, concludes = narrowed(result(last), computed), bool(_CONCLUDES.search(last))
    lead = narrowed(fresh(earlier[0])) if earlier and "=" not in earlier[0] else []
    is_set_off = bool(bold) and all(each in lead for each in bold)
    if lead and (is_set_off or _EXPLAINS.search(" ".join(parts[parts.index(earlier[0]) + 1 :][:3]))):
        return Answered(lead + end if concludes else lead, [*result(last), *bold])
    # A last sentence that is not marked as the result may be an afterthought.
    before = [] if concludes else [*lead, *computed, *(result(earlier[-1]) if earlier else [])]
    return Answered(end, [*result(last), *bold, *before])


def _plain(text: str) -> str:
    text = text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}\n{text[-_LONGEST // 2 :]}"
    # Unicode would fold 1½ to 11/2, and 10² to 102.
    text = _SUPERSCRIPT.sub(r"^\g<0>", re.sub("(?<=\\d)(?=[\u00bc-\u00be\u2150-\u215e])", " ", text))
    text = unicodedata.normalize("NFKC", text).casefold()
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return text


def _read(match: re.Match[str]) -> Number | None:
    if match["digits"]:
        value = Fraction(re.sub("[, ]", "", match["digits"])) * _SCALES.get(match["scale"], 1)
        value *= Fraction(10) ** int(match["exponent"] or 0)
    elif match["over"]:
        if not int(match["under"]):
            return None
        value = int(match["whole"] or 0) + Fraction(int(match["over"]), int(match["under"]))
    elif match["part"]:
        value = Fraction(_SMALL.get(match["parts"], 1), _PARTS[match["part"]])
    else:
        value = Fraction(_spelled(match["words"]))
    decimals = len((match["digits"] or "").partition(".")[2])
    return Number(-value if match["minus"] else value, bool(match["percent"]), decimals)


def _spelled(words: str) -> int:
    total = group = 0
    for word in re.split("[- ]", words):
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        elif word != "and":
            group += _SMALL.get(word, 1)
    return total + group
