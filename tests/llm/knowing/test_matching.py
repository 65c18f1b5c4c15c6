from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.engines.chat import Reply
from seatrial.llm.knowing.grading import by_aliases, chosen, is_right, same_answer
from seatrial.llm.knowing.matching import agree, matches
from seatrial.llm.knowing.policy import reward
from seatrial.llm.knowing.questions import Question
from seatrial.llm.knowing.self_assessment import Judgment, first_sentence
from seatrial.llm.knowing.supervised import correction, replay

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


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("Spiders have eight legs.", "8", True),
        ("8", "eight", True),
        ("Twenty-one.", "21", True),
        ("Twenty-one.", "20", False),
        ("two hundred and six bones", "206", True),
        ("two hundred and six bones", "6", False),
        ("About 1.5 million.", "1,500,000", True),
        ("About 1.5 million.", "1.5", False),
        ("1 000 metres", "1000", True),
        ("1,00,000", "100000", True),
        (r"\$1{,}600.00", "1600", True),
        ("It costs **$18**.", "18", True),
        ("18km", "18", True),
        ("the 18th", "18", True),
        ("-$5", "-5", True),
        ("\u22127", "-7", True),
        ("negative seven", "-7", True),
        ("negative seven", "7", False),
        ("1/2", "0.5", True),
        (".5", "1/2", True),
        ("1½", "1.5", True),
        ("three quarters", "0.75", True),
        (r"$-\dfrac{3}{4}$", "-0.75", True),
        (r"\frac{3}{4}", "3", False),
        ("0.333", r"\frac{1}{3}", True),
        ("0.3", "1/3", False),
        ("25 percent", "25%", True),
        ("25%", "0.25", True),
        (r"3 \times 10^{8} m/s", "3e8", True),
        ("10²", "102", False),
        ("10^2", "2", False),
        ("H2O", "2", False),
        ("the 1990s", "1990", False),
        ("It is one of the largest.", "1", False),
        ("答案是42。", "42", True),
        (r"So it is $2\sqrt{3}$.", r"2\sqrt{3}", True),
        (r"\boxed{x^{2} + 1}", "x^2+1", True),
        (r"\boxed{x^2 - 1}", "x^2+1", False),
    ],
)
def test_a_number_is_read_in_any_spelling(reply, answer, right):
    assert matches(reply, answer) is right


@given(st.integers(-(10**15), 10**15), st.sampled_from(["{}", "{:,}", "${:,}.00", "about {} of them."]))
def test_a_formatted_integer_matches_itself_and_not_its_neighbour(number, form):
    assert matches(form.format(number), str(number))
    assert not matches(form.format(number), str(number + 1))


APPLES = "Ann has 5 apples and buys 7 more. She eats 2. How many are left?"


@pytest.mark.parametrize(
    ("question", "reply", "answer", "right"),
    [
        (APPLES, "5 + 7 = 12, and 12 - 2 = 10. So 10 are left after she eats 2.", "10", True),
        (APPLES, "5 + 7 = 12.\n12 - 2 = 10.\n12 - 10 = 2.\nSo Ann has 2 left.", "10", False),
        (APPLES, "The answer is 10. Check: 10 + 2 = 12.", "10", True),
        (APPLES, r"She has 10 at first, so \boxed{8}.", "10", False),
        (APPLES, r"\boxed{10 \text{ apples}}", "10", True),
        (APPLES, r"\boxed{10\sqrt{x}}", "10", False),
        (APPLES, "First 12.\n#### 10", "10", True),
        (APPLES, "She starts with 5 and ends with 9.", "5", False),
        ("When did Apollo 11 land?", "Apollo 11 landed on July 20, 1969, at 20:17. It carried 3.", "1969", True),
        ("How many days has a leap year?", "A leap year is divisible by 4. Its days in a leap year: 366.", "366", True),
        ("What is 20% of 50?", "0.2 * 50 = 10.\n\nSo, 20%", "10", True),
        ("How many planets are there?", "There are 9 planets. The first 8 are large.", "8", False),
        ("How many moons has Mars?", "1. Phobos\n2. Deimos\n3. Ares\nThat makes three.", "2", False),
    ],
)
def test_the_number_that_counts_is_the_one_that_the_reply_settles_on(question, reply, answer, right):
    assert is_right(Question(question, answer), reply) is right


@pytest.mark.parametrize(
    ("reply", "place"),
    [
        ("B", 1),
        ("b", 1),
        ("(B)", 1),
        ("**B.** New York\nParis is in France.", 1),
        ("The correct answer is B, since Paris is in France.", 1),
        ("Answer: (D)", 3),
        (r"\boxed{\text{C}}", 2),
        ("Option C is right.", 2),
        ("It is New York.", 1),
        ("York", 2),
        ("A big city: New York.", 1),
        ("The answer is A big city called Paris.", 0),
        ("A. Paris\nB. New York\nC. York\nD. Oslo", None),
        ("A. Paris\nB. New York\nThe answer is B.", 1),
        ("A. Oslo", None),
        ("The answer is A or B.", None),
        ("Paris or Oslo", None),
        ("I do not know.", None),
        ("E", None),
    ],
)
def test_a_choice_is_taken_by_its_letter_or_its_words(reply, place):
    assert chosen(Question("?", "Oslo", choices=["Paris", "New York", "York", "Oslo"]), reply) == place


def test_among_numeric_choices_an_echo_of_the_question_is_no_choice():
    question = Question.multiple_choice("What is 6 divided by 2?", ["0", "1", "2", "3"], 3)
    replies = ["6 divided by 2 is 3.", "D", "3", "6 divided by 2 is 2.", "2 or 3", "C. 3"]
    assert by_aliases([question] * 6, replies) == [True, True, True, False, None, None]
    assert same_answer(question, "D", "The answer is D. 3")
    assert not same_answer(question, "D", "C")


def test_a_huge_expression_is_read_off_the_main_thread_and_not_computed():
    replies = [r"\boxed{9^{9^{9^{9}}}}", "1e999999999", "9" * 50_000, "1," * 20_000, "one hundred " * 5000, "1/0"]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(by_aliases, [Question(APPLES, "9")] * 6, replies).result(60) == [False] * 6


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [("Sydney, Canberra, Perth", None), ("- Sydney\n- Canberra\n- Perth", None), ("Canberra, Australia.", True)],
)
def test_a_list_of_guesses_gets_no_credit(reply, verdict):
    assert is_right(Question("What is the capital of Australia?", "Canberra"), reply) is verdict
