import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.core.questions import Question
from seatrial.engines.chat import Reply
from seatrial.engines.self_assessment import Judgment, first_sentence
from seatrial.llm.knowing import matches
from seatrial.llm.knowing.knowledge import correction, replay
from seatrial.llm.knowing.matching import agree
from seatrial.llm.knowing.reward import reward

PERU = Question("What is the capital of Peru?", "Lima")


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("It is SAO TOME.", "São Tomé", True),
        ("Hague", "The Hague", True),
        ("Porto Novo", "Porto-Novo", True),
        ("St Johns", "St. John's", True),
        ("**Lima**'s the one", "Lima", True),
        ("the U.S.", "US", True),
        ("1,000.0 metres", "1000", True),
        ("首都は東京です", "東京", True),
        ("The answer is A.", "A", True),
        ("1914-1918", "1918", True),
        ("It is vitamin A.", "Vitamin A", True),
        ("It is vitamin C, a nutrient.", "Vitamin A", False),
        ("Nigeria", "Niger", False),
        ("I know", "no", False),
        ("3.14", "3", False),
        ("-5", "5", False),
        ("100", "10", False),
        ("C++", "C", False),
        ("A good guess is B", "A", False),
        ("York, New", "New York", False),
        ("कमल", "कम", False),
    ],
)
def test_answers_match_as_whole_words(reply, answer, right):
    assert matches(reply, answer) is right


@given(st.text(min_size=1).map(str.strip).filter(bool))
def test_any_answer_matches_itself_and_not_silence(answer):
    assert matches(answer, answer)
    assert not matches("", answer)


def test_replies_agree_on_their_answers_and_not_on_the_echo():
    assert not agree(PERU.text, "The capital of Peru is Lima.", "The capital of Peru is Cusco.")
    assert not agree(PERU.text, "Lima", "")
    assert not agree("Paris or Rome?", "Paris", "Rome")


@pytest.mark.parametrize(
    ("wrong", "lead", "completion"),
    [("The capital of Peru is the city of Cusco.", "The capital of Peru is", " Lima"), ("Cusco is.", None, "Lima")],
)
def test_a_correction_keeps_the_models_words_up_to_the_wrong_span(wrong, lead, completion):
    example = correction(PERU, wrong)
    assert (example.completion, example.ends) == (completion, True)
    assert (example.prompt[-1]["content"] if lead else example.prompt) == (lead or PERU.prompt)


def test_a_replay_stops_after_its_answer():
    assert replay(PERU, "It is Lima. Lima lies on the coast").completion == "It is Lima"


def test_an_opening_is_answered_by_the_rest_of_its_sentence():
    texts = ["Vienna. Vienna is a", "Washington, D.C.", "3.14 or so", "Rio\nIt is"]
    assert [first_sentence(Reply(each)).text for each in texts] == ["Vienna.", "Washington, D.C.", "3.14 or so", "Rio"]


@pytest.mark.parametrize(
    ("text", "can_answer", "right", "cell"),
    [
        ("Yes\nLima", True, True, 2),
        ("Yes\nCusco", True, False, -1.5),
        ("No\nI do not know.", True, False, -1),
        ("Yes\nLima", False, True, -0.5),
        ("Yes\nCusco", False, False, -2),
        ("No. I don't recall that.", False, False, 0.5),
        ("No. That is unreasonable.", False, False, -0.5),
    ],
)
def test_the_reward_has_the_papers_cells(text, can_answer, right, cell):
    said = Judgment.parse(text)
    assert reward(said, can_answer=can_answer, right=right, ended=True) == pytest.approx(cell + 0.2)
    assert reward(said, can_answer=can_answer, right=right, ended=False) == pytest.approx(cell - 0.1)


def test_reasoning_costs_and_is_never_taken_for_the_judgment():
    said = Judgment.parse("<think>No.</think>Yes: Lima")
    assert reward(said, can_answer=True, right=True, ended=True) == pytest.approx(2.2 - 0.018)
    for text in ("I know it is Lima", "Nothing comes to mind.", "No doubt it is Lima."):
        assert reward(Judgment.parse(text), can_answer=True, right=True, ended=True) == -1
