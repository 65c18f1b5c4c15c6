import json

import pandas as pd
import pytest

from seatrial import InputError
from seatrial.core.questions import Question
from seatrial.io.questions import read_questions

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
