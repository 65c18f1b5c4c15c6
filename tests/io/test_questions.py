import json

import pandas as pd
import pytest

from seatrial import InputError
from seatrial.io.questions import read_questions
from seatrial.llm.knowing.questions import Question

KYIV = Question("Capital of Ukraine?", ["Kyiv", "Kiev"])


@pytest.mark.parametrize(
    "record",
    [
        {"question": KYIV.prompt, "answers": ["Kyiv", "Kiev"], "text": "A passage."},
        {"Question": KYIV.prompt, "Answer": "Kyiv", "aliases": ["Kiev", "Kyiv"]},
        {"question": KYIV.prompt, "answer": {"aliases": ["Kiev"], "value": "Kyiv"}},
        {"question": KYIV.prompt, "answers": {"text": ["Kyiv", "Kiev"], "answer_start": [0, 9]}},
        {"prompt": [{"role": "user", "content": KYIV.prompt}], "answers": "Kyiv | Kiev"},
    ],
)
def test_the_usual_record_layouts_give_one_question(tmp_path, record):
    (tmp_path / "q.jsonl").write_text(json.dumps(record))
    assert read_questions(tmp_path / "q.jsonl") == [KYIV]


@pytest.mark.parametrize("cell", ['["Kyiv", "Kiev"]', "['Kyiv', 'Kiev']", "['Kyiv' 'Kiev']", "Kyiv|Kiev"])
def test_a_list_in_a_cell_is_a_list(tmp_path, cell):
    pd.DataFrame({"question": [KYIV.prompt], "answers": [cell]}).to_csv(tmp_path / "q.csv", index=False)
    assert read_questions(tmp_path / "q.csv") == [KYIV]


def test_parquet_lists_numbers_and_words_that_look_missing_are_answers(tmp_path):
    pd.DataFrame({"question": [KYIV.prompt], "answers": [["Kyiv", "Kiev"]]}).to_parquet(tmp_path / "q.parquet")
    assert read_questions(tmp_path / "q.parquet") == [KYIV]
    (tmp_path / "q.csv").write_text("question,answer,teach,split\nSodium?,Na,TRUE,dev\nBond?,007,no,\nCode?,NA,,\n")
    found = [(each.answers, each.teach, each.split) for each in read_questions(tmp_path / "q.csv")]
    assert found == [(("Na",), True, "validation"), (("007",), False, None), (("NA",), None, None)]
    (tmp_path / "q.jsonl").write_text('{"question": "a", "answer": 0}\n{"question": "b", "answers": "[1969, 69]"}')
    assert [each.answers for each in read_questions(tmp_path / "q.jsonl")] == [("0",), ("1969", "69")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a"}, 'no "answers"'),
        ({"answers": "a"}, 'no "question"'),
        ({"question": "a", "answers": [" "]}, '"answers" is empty'),
        ({"question": "a", "answers": {"x": 1}}, "expected an answer"),
        ({"question": "a", "answers": "b", "teach": "maybe"}, "unknown teach"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, message):
    (tmp_path / "q.jsonl").write_text('{"question": "q", "answers": "a"}\n' + json.dumps(record))
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read_questions(tmp_path / "q.jsonl")


def test_an_accent_typed_apart_makes_no_other_group(tmp_path):
    rows = [{"question": "Who?", "answer": "I", "group": group} for group in ("caf\u00e9", "cafe\u0301")]
    (tmp_path / "questions.json").write_text(json.dumps(rows))
    assert {each.group for each in read_questions(tmp_path / "questions.json")} == {"café"}


def written(folder, records, name="questions.jsonl"):
    if name.endswith(".csv"):
        pd.DataFrame(records).to_csv(folder / name, index=False)
    else:
        (folder / name).write_text("".join(json.dumps(each) + "\n" for each in records))
    return read_questions(folder / name)


SUM = {"question": "What is 2 + 3?"}
OFFERED = ["4", "5", "6", "7"]


@pytest.mark.parametrize("name", ["questions.jsonl", "questions.csv"])
@pytest.mark.parametrize(
    "record",
    [
        {"subject": "sums", "choices": OFFERED, "answer": 1},
        {"choices": {"text": OFFERED, "label": ["1", "2", "3", "4"]}, "answerKey": "2"},
        {"options": OFFERED, "answer": "B", "answer_index": 1},
        {"A": 4, "B": 5, "C": 6, "D": 7, "Answer": "(b)"},
        {"choices": OFFERED, "answer": "5"},
    ],
)
def test_the_answer_to_a_multiple_choice_question_is_a_choice(tmp_path, record, name):
    [question] = written(tmp_path, [SUM | record], name)
    assert question.answers == ("B. 5", "5")
    assert question.prompt.startswith("What is 2 + 3?\nA. 4\nB. 5\nC. 6\nD. 7\n")


def test_one_reading_of_the_answers_must_fit_the_whole_file(tmp_path):
    def answers(*places, choices=OFFERED):
        return [
            each.answers[0] for each in written(tmp_path, [SUM | {"choices": choices, "answer": n} for n in places])
        ]

    assert answers(0, 2) == ["A. 4", "C. 6"]
    assert answers(2, 4) == ["B. 5", "D. 7"]
    with pytest.raises(InputError, match="counted from 0 or a place counted from 1"):
        answers(1, 2)
    with pytest.raises(InputError, match="a choice's text or a place counted from 0"):
        answers(0, 1, choices=["1", "0"])
    with pytest.raises(InputError, match='line 2: the answer "9" names no choice'):
        answers(0, 9)


@pytest.mark.parametrize(
    ("record", "answer", "group"),
    [
        (SUM | {"answer": "She adds 2+3=<<2+3=5>>5 apples.\n#### 5"}, "5", ""),
        ({"problem": SUM["question"], "solution": r"So $\boxed{\frac{10}{2}}$."}, r"\frac{10}{2}", ""),
        (SUM | {"a": 2, "b": 3, "answer": 5}, "5", ""),
        ({"problem": SUM["question"], "solution": "Add them.", "answer": "5"}, "5", ""),
        ({"metadata": "{'topic': 'Science', 'urls': []}", "problem": SUM["question"], "answer": "5"}, "5", "Science"),
    ],
)
def test_gsm8k_math_and_simpleqa_give_their_final_answer(tmp_path, record, answer, group):
    assert written(tmp_path, [record], "questions.csv") == [Question(SUM["question"], answer, group=group)]
