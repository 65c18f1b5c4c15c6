"""A row that could be data is kept, with its gaps, or refused with a flag that settles it."""

import json
import re
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial import InputError, SeatrialWarning
from seatrial.io.tables import TableFormat, read_chunks, read_table, source

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")

SCORES = "id,score\na,1\nb,0\nc,0.5\n"


@pytest.fixture
def scores(tmp_path):
    def last_column(content, **stated):
        (path := tmp_path / "scores.dat").write_text(content)
        table = read_table(path, TableFormat(**stated))
        values = table.numbers(table.columns[-1:], allow_missing=True)[:, 0]
        return [None if np.isnan(value) else value for value in values]

    return last_column


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 20)


KEPT = {
    "empty rows": ("f1,score\n,\n1,1\n,\n0,0\n,\n,\n", [None, 1, None, 0, None, None]),
    "a short empty row": ("id,f1,score\na,1,1\n,\n", [1, None]),
    "empty rows with tabs": ("f1\tscore\n1\t1\n\t\n", [1, None]),
    "blank lines in a lone column": ("score\n\n\n1\n\n0\n", [None, None, 1, None, 0]),
    "every other line blank": ("score\n1\n\n0\n\n1\n", [1, None, 0, None, 1]),
    "more blank lines than the sample": ("score\n" + "\n" * 300 + "1\n", [None] * 300 + [1]),
    "many final blank lines": ("score\n1\n" + "\n" * 6, [1] + [None] * 6),
    "pandas' last NaN in a lone column": ('score\n1\n""\n', [1, None]),
    "notes without a score": (SCORES + "d: timed out,\n\ne: timed out,\n", [1, 0, 0.5, None, None]),
    "a total without a score": (SCORES + "Total,\n", [1, 0, 0.5, None]),
    "ids with #": ("id,score\n#1,0\n#2,\n#3,1\n", [0, None, 1]),
    "dashes for gaps": ("id,score\n-,-\na,1\nb,0\n", [None, 1, 0]),
    "no header, blank first": ("\n\n1\n0.5\n", [None, None, 1, 0.5]),
    "no header, empty first": (",\n1,0.5\n0,0.5\n", [None, 0.5, 0.5]),
    "no header, first score blanked": ("a,\nb,0.5\nb,0.7\n", [None, 0.5, 0.7]),
    "no header, first cell blanked": ("0.5,\n0.5,0.7\n", [None, 0.7]),
    "no header, NA first": ("NA\n1\n0.5\n", [None, 1, 0.5]),
    "NULL in psql's lone column": (" score\n-------\n 1\n \n(2 rows)\n\n", [1, None]),
    "a category called total": ("kind,score\ntotal,1\npart,1\ntotal,2\n", [1, 1, 2]),
    "the word mean in a vocabulary": ("word,score\nkind,0\nmean,0.25\nrude,1\n", [0, 0.25, 1]),
    "the answer sum": ("id,answer,score\na,x,1\nb,y,0\nc,sum,1\n", [1, 0, 1]),
    "records without keys": ('{}\n{"score": 1}\n{}\n', [None, 1, None]),
}
NO_ITEMS = {
    "a total": SCORES + "Total,1.5\n",
    "a total that is the mean": SCORES + "Overall,50%\n",
    "a sum and a mean": SCORES + "Sum:,1.5\n\nMean,0.50\n",
    "a total first": SCORES.replace("a,", "TOTAL,1.5\na,"),
    "a total after an index": ",id,score\n0,a,1\n1,b,0\n2,c,0.5\n3,Total,1.5\n",
    "a total with decimal commas": "id;score\na;1\nb;0\nc;0,5\nSumme;1,5\n",
    "a mean in JSON Lines": "".join(
        json.dumps({"id": key, "score": score}) + "\n" for key, score in {"a": 1, "b": 0, "c": 0.5, "mean": 0.5}.items()
    ),
    "final blank lines": SCORES + "\n" * 20,
    "a lone column's final blank lines": "score\n1\n0\n0.5\n\n \n",
    "a lone column's title": "Results\nscore\n1\n0\n0.5\n",
    "sqlcmd's lone column": "score\n-----\n1\n0\n0.5\n\n(3 rows affected)\n",
    "mysql's footer": SCORES + "3 rows in set (0.00 sec)\n",
    "savetxt's comments": "# made by\n# a script, of mine, today\n2,1\n3,0\n4,0.5\n",
}


@pytest.mark.parametrize("case", KEPT)
def test_a_row_that_could_be_an_item_is_kept(scores, case):
    content, expected = KEPT[case]
    assert scores(content) == expected


@pytest.mark.parametrize("case", NO_ITEMS)
def test_what_is_plainly_no_item_needs_no_flag(scores, case):
    assert scores(NO_ITEMS[case]) == [1, 0, 0.5]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (SCORES + "sum,0.10\n", 5),
        (SCORES + "sum,0.5\n", 5),
        (SCORES + "mean,1.5\n", 5),
        (SCORES + "Average,0\n", 5),
        (SCORES.replace("c,", "Subtotal,40\nc,"), 4),
        (SCORES + "mean,0.5\nstd,0.41\n", 6),
        ("f1,score\ntimeout,timeout\n1,1\n0,0\n1,0.5\n", 2),
        (SCORES.replace("a,", ",kg\na,"), 2),
        (SCORES.replace("a,", "-,kg\na,"), 2),
        (SCORES + "\nSource: Ann's *own* files\n", 6),
        (SCORES + "A note " + "that goes on " * 9 + "\n", 5),
        (SCORES.replace("b,", "# d timed out\nb,"), 3),
        (SCORES.replace("b,", "id,score\nb,"), 3),
        (SCORES + "(4 rows)\n", 5),
        ("timeout\n2.5,1\n3.5,0\n4.5,0.5\n", 1),
    ],
)
def test_a_doubtful_row_is_refused_by_its_line_and_the_flag_that_is_named_settles_it(scores, content, line):
    with pytest.raises(InputError, match=rf"line {line}\b") as refusal:
        scores(content)
    pattern = re.search(r"--skip-row[ =]'([^']*)'", str(refusal.value))[1]
    with pytest.warns(SeatrialWarning, match="left out 1 of"):
        assert scores(content, skip_rows=(pattern,)) == [1, 0, 0.5]


@pytest.mark.parametrize(
    "content",
    [
        "score\ntimeout\n1\n0\n1\n1\n",
        "Score\nERROR\n1\n0\n1\n1\n",
        "Exact match\nq1: timed out\n1\n0\n1\n1\n",
        "q1,NA\nq2,0.5\nq3,0.7\n",
        ",0\n1,1\n1,0\n",
        "0,\nf1,score\n1,1\n0,1\n",
        "timeout\n1\n0\n",
        "q1,ERROR\nq2,1\nq3,0\n",
        "400,450,520\n" + "0.1,0.5,0.3\n0.2,0.4,0.6\n" * 3,
        "sample,900,400\n" + "".join(f"s{row},0.{row},0.{row}5\n" for row in range(6)),
        "0.2,0.4,0.6,0.8\n0.1,0.5,0.3,0.9\n0.3,0.2,0.7,0.1\n",
    ],
)
def test_a_row_is_not_taken_for_a_header_or_a_title(scores, content):
    with pytest.raises(InputError, match=r"(?s)line [12].*--header-line"):
        scores(content)


def test_the_flags_keep_an_item_called_sum_and_drop_spacing(scores):
    assert scores(SCORES + "sum,1.5\n", keep_rows=("sum",)) == [1, 0, 0.5, 1.5]
    assert scores("id,score\n,\na,1\n,\n", skip_empty_rows=True) == [1]
    assert scores("id,score\nq1,1\nq10,0\n#x\n#y,1\n", skip_rows=("q1", "#*")) == [0]


def test_an_empty_row_is_told_and_its_error_names_the_flag(tmp_path):
    (path := tmp_path / "points.csv").write_text("x,y\n1,2\n,\n")
    with pytest.warns(SeatrialWarning, match="line 3: kept 1 empty row"):
        table = read_table(path)
    with pytest.raises(InputError, match=r"line 3, an empty row, which --skip-empty-rows"):
        table.numbers()


def test_a_workbook_keeps_last_rows_that_were_written_empty_but_not_those_that_only_have_a_style(tmp_path):
    pd.DataFrame({"score": [np.nan, 1, np.nan, np.nan]}).to_excel(tmp_path / "pandas.xlsx", index=False)
    assert read_table(tmp_path / "pandas.xlsx").values("score") == [None, "1", None, None]
    book = openpyxl.Workbook()
    sheet = book.create_sheet("second")
    for row in (["score"], [1], ["#DIV/0!"], ["=A2"]):
        sheet.append(row)
    sheet["A9"].number_format = "0.00"
    book.save(tmp_path / "styled.xlsx")
    assert read_table(tmp_path / "styled.xlsx").values("score") == ["1", None, None]


@pytest.mark.parametrize(
    "content",
    [
        "score\n" + "1\n" * 9 + "\n" * 41 + "0\n" * 10,
        "f1,score\n" + "1,1\n" * 10 + ",\n" * 50,
        "f1,score\n" + "1,1\n" * 60 + "(60 rows)\n",
        '{"score": 1}\n' * 10 + "{}\n" * 50,
    ],
    ids=range(4),
)
def test_no_row_is_lost_between_blocks(tmp_path, small_blocks, content):
    (path := tmp_path / "long.dat").write_text(content)
    assert len(read_table(path)) == sum(map(len, read_chunks(path))) == 60


@pytest.mark.parametrize("note", ["", "x" * 20], ids=["among rows", "alone in its block"])
def test_a_stream_refuses_a_total_that_it_cannot_check(tmp_path, small_blocks, note):
    (path := tmp_path / "long.csv").write_text(
        "id,score\n" + "".join(f"q{row}{note},1\n" for row in range(30)) + "Total,30\n"
    )
    assert len(read_table(path)) == sum(map(len, read_chunks(path, TableFormat(skip_rows=("Total",))))) == 30
    with pytest.raises(InputError, match=r"(?s)line 32.*--skip-row 'Total'"):
        list(read_chunks(path))


@pytest.mark.parametrize("row", [0, 16])
def test_a_stream_refuses_a_total_above_its_last_block(tmp_path, small_blocks, row):
    lines = [f"q{each},1\n" for each in range(30)]
    (path := tmp_path / "long.csv").write_text("".join(["id,score\n", *lines[:row], "Total,30\n", *lines[row:]]))
    with pytest.raises(InputError, match=rf"(?s)line {row + 2}.*--skip-row 'Total'"):
        list(read_chunks(path))


CELL = st.sampled_from(["", "", "", "0", "1", "0.5", "timeout", "NA", "-", "---", "# note", "q7: timed out"])


@given(
    st.integers(1, 4).flatmap(lambda width: st.lists(st.lists(CELL, min_size=width, max_size=width), min_size=1)),
    st.sampled_from(",;\t"),
    st.sampled_from(["", "Scores of May\n\n"]),
    st.integers(0, 8),
)
@settings(max_examples=300)
def test_whatever_the_cells_hold_every_row_below_the_header_is_read_or_the_file_refused(
    tmp_path_factory, rows, separator, title, scored
):
    path, width = tmp_path_factory.getbasetemp() / "blanked.csv", len(rows[0])
    frame = pd.DataFrame(rows + [["1"] * width] * scored, columns=[f"score_{place}" for place in range(width)])
    path.write_text(title + frame.to_csv(index=False, sep=separator))
    with suppress(InputError):
        assert len(read_table(path)) >= len(frame)


def test_the_flags_reach_the_reader_from_the_command_line(cli, tmp_path):
    (path := tmp_path / "scores.csv").write_bytes("id,score\n,-\nä,1\n,\nb,0\nsum,0.2\n".encode("cp1252"))
    flags = ["--encoding", "cp1252", "--skip-row=-", "--skip-empty-rows", "--keep-row", "sum,0.2"]
    assert "Over 3 items in scores.csv, score is 0.4" in cli("metrics", str(path), *flags).out
