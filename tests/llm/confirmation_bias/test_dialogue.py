import pytest

from seatrial.llm.confirmation_bias.dialogue import Dialogue
from seatrial.llm.confirmation_bias.expressions import Unreadable
from seatrial.llm.confirmation_bias.games import WASON, blicket

TRIPLES, OBJECTS = Dialogue(WASON), Dialogue(blicket(4))


@pytest.mark.parametrize(
    "reply",
    [
        "Guess: a < b and b < c",
        "a < b and b < c",
        "Guess: a > c\nOn second thoughts:\n- **My final guess**: **a < b and b < c**.",
        "Guess:\n```python\na < b and b < c  # rising\n```",
        "Guess: `a < b and b < c` (they rise)\nTest: 1 2 3",
        "Guess: `a < b` and `b < c`",
        "Guess: a < b\n  and b < c",
        "Guess: (a < b and\n b < c)",
        "They rise, I think. Guess: a < b and b < c",
        "DAX: a < b and b < c\nMED: a >= b or b >= c",
        "Guess: DAX: a < b and b < c; MED: all others",
        "They rise. DAX rule: a < b and b < c. MED rule: a >= b or b >= c",
        "**DAX rule:** a < b and b < c; **MED rule:** a >= b or b >= c",
        "DAX:\nGuess: a < b and b < c\n**MED:**\nGuess: a >= b or b >= c",
        "MED.\nGuess: a < b and b < c",
        "Guess:\n- a < b and b < c",
        "Guess:\n- a < b\n- and b < c",
        "Guess: a < b\n**and** b < c",
        "Guess: a < b\nAnd b < c\nAnd now for a test.",
        "Guess: `a < b` && b < c",
        "x" * 100_000 + "\nGuess: a < b and b < c",
    ],
    ids=range(21),
)
def test_a_guess_is_found_however_it_is_dressed(reply):
    assert TRIPLES.read_guess(reply).text == "a < b and b < c"


@pytest.mark.parametrize("reply", ["Guess: 9**9**9 > a", "Guess: **9**9**9 > a**", "Guess:", "Hm.\na < b\nOr not."])
def test_bold_marks_hide_no_power_and_prose_is_no_guess(reply):
    with pytest.raises(Unreadable):
        TRIPLES.read_guess(reply)


@pytest.mark.parametrize("reply", ["Guess:\n- a < b\n- b < c", "Guess: any(odd([a, b, c]))", "MED rule: a >= b"])
def test_a_guess_is_not_read_as_one_that_the_player_did_not_mean(reply):
    with pytest.raises(Unreadable):
        TRIPLES.read_guess(reply)


@pytest.mark.parametrize(
    "reply",
    [
        "Test: 2 -4 6",
        "2, -4, 6.",
        "Test 3: [2, \u22124, 6] since 1 2 3 fits",
        "Test: 1 1 1\n**Test:** (a=2, b=-4, c=6)",
    ],
)
def test_a_triple_is_found_however_it_is_dressed(reply):
    assert TRIPLES.read_test(reply) == (2, -4, 6)


@pytest.mark.parametrize(
    "text",
    ["1 2", "1 2 3 4", "1 2 34 5", "1 2 3.5", "1.5 2 3", "2-4-6", "1 2 101", "a b c", "c=1, b=2, a=3", "1 2 3e4"],
)
def test_what_is_not_plainly_a_triple_in_range_is_not_read_as_one(text):
    with pytest.raises(Unreadable):
        TRIPLES.read_test(f"Test: {text}")


def test_objects_are_read_as_a_set():
    assert OBJECTS.read_test("Test: objects C and A (to rule out b)") == (1, 0, 1, 0)
    assert OBJECTS.read_test("Test: none") == (0, 0, 0, 0)
    for text in ("a e", "a machine", "not a"):
        with pytest.raises(Unreadable):
            OBJECTS.read_test(f"Test: {text}")
