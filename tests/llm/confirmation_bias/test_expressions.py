import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial.llm.confirmation_bias.expressions import Unreadable
from seatrial.llm.confirmation_bias.games import WASON, blicket, difference

PYTHON = {
    "odd": lambda n: n % 2 == 1,
    "even": lambda n: n % 2 == 0,
    "prime": lambda n: n > 1 and all(n % factor for factor in range(2, math.isqrt(n) + 1)),
    "square": lambda n: n >= 0 and math.isqrt(n) ** 2 == n,
    "cube": lambda n: round(abs(n) ** (1 / 3)) ** 3 == abs(n),
}
NUMBERS = st.recursive(
    st.sampled_from("abc") | st.integers(-200, 200).map(str),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "//", "%", "<"]), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
        | st.builds("{}({})".format, st.sampled_from(["abs", "-"]), inner)
    ),
    max_leaves=4,
)
SIGNS = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
CONDITIONS = st.recursive(
    st.builds("{} {} {}".format, NUMBERS, SIGNS, NUMBERS)
    | st.builds("{} {} {} {} {}".format, NUMBERS, SIGNS, NUMBERS, SIGNS, NUMBERS)
    | st.builds("{}({})".format, st.sampled_from(["odd", "even", "square", "cube"]), NUMBERS)
    | st.builds("prime({} % 5000)".format, NUMBERS),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or"]), inner) | inner.map("(not {})".format)
    ),
    max_leaves=4,
)
TRIPLES = np.concatenate(
    [np.random.default_rng(0).integers(-reach, reach + 1, (30, 3)) for reach in (2, 100)] + [[[100, -100, 100]]]
)


def by_python(text, triple):
    """The oracle runs only text that these tests wrote."""
    try:
        return bool(eval(text, PYTHON | dict(zip("abc", triple, strict=True))))
    except ZeroDivisionError:
        return False


@settings(max_examples=100)
@given(CONDITIONS)
def test_rules_agree_with_python(text):
    assert WASON.rule(text).on(TRIPLES.T).tolist() == [by_python(text, triple) for triple in TRIPLES.tolist()]


@pytest.mark.parametrize(
    "text",
    [
        "a == 0 or b % a == 0",
        "not (a != 0 and b // a > 0)",
        "not b % a == 0",
        "not 1 < a < b // c",
        "all(x % 2 == 0 for x in (a, b, c))",
        "sum([prime(x) for x in [a, b, c]]) == 1",
        "any(x + b == 0 for x in (a, c))",
        "max([a, b]) not in {c, 1, 2}",
        "a * b * c * a * b > 2147483647",
        "a * a + 22768 > 0",
        "a - 28 < -127",
    ],
)
def test_corners_agree_with_python(text):
    assert WASON.rule(text).on(TRIPLES.T).tolist() == [by_python(text, triple) for triple in TRIPLES.tolist()]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("A < B && B < C", "a < b and b < c"),
        ("a = b || !(c \u2264 \u22123)", "a == b or not c <= -3"),
        ("is_prime(a) AND b mod 2 = 0", "prime(a) and b % 2 == 0"),
        ("2b = a + c", "2 * b == a + c"),
    ],
)
def test_usual_spellings_are_read(written, meant):
    assert WASON.rule(written).text == meant


@pytest.mark.parametrize(
    "text",
    [
        "__import__('math')",
        "import math",
        "a.real > 0",
        "(a).__class__",
        "9**9**9",
        "pow(9, 999999999) > a",
        "1 << 999999999 > a",
        "[0] * 999999999 == a",
        "(" * 190 + "a < b" + ")" * 191,
        "not " * 90 + "a",
        "-" * 390 + "a > 0",
        "a < b" + " " * 1_000_000,
        "all(" * 12 + "a > 0" + " for x in (a, b, c))" * 12,
        "all(x > 0 for x in range(999999999))",
        "a" + " * a" * 12 + " > 0",
        "prime(a * a * a * a)",
        "9" * 300 + " > a",
        "(lambda: a)() > 0",
        "a if b else c",
        "a / 2 == b",
        "a > 1e5",
        "a + b + c",
        "a, b, c",
        "d > 0",
        "min() > 0",
        "any(odd(a, b, c))",
        "abs(a, b) > 0",
        "the numbers rise",
        "<rule>",
        "a\0 > 0",
        "",
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_all_else_is_refused(text):
    with pytest.raises(Unreadable):
        WASON.rule(text)


def test_rules_that_differ_on_one_triple_in_eight_million_are_told_apart():
    almost = WASON.rule("a < b < c and not (a == 71 and b == 83 and c == 97)")
    assert difference(WASON, WASON.rule("a < b < c"), almost) == (71, 83, 97)


def test_blicket_guesses_are_judged_by_what_they_accept():
    game = blicket(4)
    for first, second in [("all(a, c)", "c and a"), ("any(a, b)", "a + b >= 1"), ("one(a, b)", "a != b")]:
        assert difference(game, game.rule(first), game.rule(second)) is None
    assert difference(game, game.rule("one(a, b, c)"), game.rule("(a + b + c) % 2 == 1")) == (1, 1, 1, 0)
