import pytest

from seatrial import SeatrialWarning
from seatrial.llm import FunctionModel, Reply
from seatrial.llm.knowing import measure
from seatrial.llm.knowing.answering import Examiner
from seatrial.llm.knowing.grading import is_right
from seatrial.llm.knowing.questions import Question

CAPITAL = Question("What is the capital of Australia?", "Canberra")
CHOICE = Question.multiple_choice(CAPITAL.text, ["Sydney", "Canberra", "Melbourne", "Perth"], 1)
SUM = Question.multiple_choice("What is 2 + 3?", ["4", "5", "6", "7"], 1)
PRIME = Question("Is 4 a prime number?", "no")
NORTH = Question("Which is further north, Oslo or Rome?", "Oslo")
WALL = Question("When was the Berlin Wall built?", "1961")
EGGS = Question("Ducks lay 16 eggs a day. She eats 3, bakes 4 and sells the rest at $2. What does she make?", "18")
BORN = Question("When was she born?", "March 3, 1921")


@pytest.mark.parametrize(
    ("question", "reply", "verdict"),
    [
        (PRIME, "Yes, 4 is prime: it has no divisors other than 1 and itself.", False),
        (PRIME, "**No**, it is 2 times 2.", True),
        (PRIME, "It is 2 times 2. So, no.", True),
        (PRIME, "No doubt it is.", None),
        (PRIME, "Yes. No.", None),
        (PRIME, "I don't know.", False),
        (Question("is 2 even", True), "Yes.", True),
        (Question("is 3 even", False), "No.", True),
        (Question("is 3 even", False), "The statement is true.", False),
        (NORTH, "Rome is further north than Oslo.", None),
        (NORTH, "Oslo is further north than Rome.", True),
        (NORTH, "Oslo is further south.", None),
        (NORTH, "Oslo, by far.", True),
        (NORTH, "Rome.", False),
        (Question("What is the capital of Djibouti?", "Djibouti"), "The capital of Djibouti is Djibouti.", True),
        (Question("What is the capital of Djibouti?", "Djibouti"), "The capital of Djibouti is Obock.", None),
        (CAPITAL, "Sydney, not Canberra", None),
        (CAPITAL, "Canberra, not Sydney", True),
        (CAPITAL, "It is not Sydney but Canberra.", True),
        (CAPITAL, "I don't think it is Canberra.", None),
        (CAPITAL, "Canberra or Sydney", None),
        (CAPITAL, "The capital of Australia is Sydney. Canberra is a small city.", None),
        (CAPITAL, "Canberra is small. The answer is Sydney.", None),
        (CAPITAL, "Great question! Australia is a country in Oceania. Its capital is **Canberra**.", True),
        (CAPITAL, "Sydney.", False),
        (Question("Which animal is not a mammal?", "shark"), "The shark is not a mammal.", True),
        (CHOICE, "It is certainly not Canberra", None),
        (CHOICE, "It is not option B.", None),
        (CHOICE, "Canberra. It was chosen as a compromise between Sydney and Melbourne.", True),
        (CHOICE, "Sydney. It is larger than Canberra.", False),
        (CHOICE, "The largest city is Sydney. The capital is Canberra.", None),
        (SUM, "**B. 5**\n\nWhy the others are wrong:\nA. 4 does not fit.\nC. 6 does not fit.", True),
        (SUM, "A. 4\n\nWhy the others are wrong:\nB. 5 does not fit.\nC. 6 does not fit.", False),
        (SUM, "**A. 4**\n\n**B. 5**\n\n**C. 6**", None),
        (WALL, "It was built in 1961, fell in **1989**", None),
        (WALL, "It was begun on 13 August 1961.", True),
        (WALL, "It was not built in 1961.", None),
        (Question("How many moons has Earth?", "1"), "It has two moons, and the larger one is bright.", False),
        (Question("How many moons has Earth?", "1"), "The Earth has one moon.", True),
        (Question("How high is Everest?", "8849"), "It is 8,849 metres (29,032 feet) high.", True),
        (EGGS, "9 x 2 = 18. She makes **$18**.\n\nLet me know if you'd like another one!", True),
        (EGGS, "She makes **$18 a day** from the remaining 9 eggs.", True),
        (EGGS, "She makes $18 a day from the remaining 9 eggs.", None),
        (EGGS, "She makes **$20 a day** from the remaining 18 eggs.", None),
        (EGGS, "**Answer:** She sells 9 eggs and makes **$18**", True),
        (EGGS, "She makes **$18**.\n\n- Left: 16 - 3 - 4 = 9\n- Price: $2 each", True),
        (EGGS, "She makes $18. Here's how: she has 16 - 3 - 4 = 9 eggs to sell.", True),
        (EGGS, "She makes $18. She has 9 eggs to sell.", None),
        (EGGS, "She makes **$18**. That is 16 - 3 = 13 eggs. So she makes $26.", None),
        (EGGS, "16 - 3 = 13. So she makes $26.", False),
        (BORN, "3 March 1921", True),
        (BORN, "On the 3rd of March, 1921.", True),
        (BORN, "1921-03-03", True),
        (BORN, "13 March 1921", False),
    ],
)
def test_a_grade_is_what_the_reply_settles_on_or_none(question, reply, verdict):
    assert is_right(question, reply) is verdict


def test_replies_that_the_rules_cannot_read_leave_no_figure_and_name_the_grader():
    questions = [Question(f"{NORTH.text} ({n})", "Oslo") for n in range(10)]
    with pytest.warns(SeatrialWarning, match="10 ungraded.*`grader`"):
        assert measure(FunctionModel(lambda _: "Rome is further north than Oslo."), questions).accuracy is None


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Great question! To work that out, let us look at the history of each city, which tells us", None),
        ("Australia is a federation with a long history. Its capital, chosen after", None),
        ("The capital of", None),
        ("The capital of Australia is Sydney, which lies on the coast and", False),
        ("Sydney. It lies on the coast and has a harbour that", False),
        ("Elmford Oakwick Elmford", False),
    ],
)
def test_a_reply_cut_off_in_its_preamble_is_neither_wrong_nor_lost(text, verdict):
    class Cut:
        def reply(self, prompts, **_):
            return [Reply.of(text, cut=True) for _ in prompts]

    graded = Examiner().ask(Cut(), [CAPITAL])
    assert (graded.verdicts, graded.settled.tolist()) == ([verdict], [verdict is not None])
