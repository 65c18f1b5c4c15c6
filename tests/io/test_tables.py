import csv
import gzip
import io
import json
import re
import zipfile
from contextlib import suppress
from itertools import pairwise
from unittest import mock

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial import InputError, SeatrialWarning
from seatrial.io.tables import TableFormat, json_rows, read, read_chunks, read_table, source

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")

CLEAN = pd.DataFrame(
    {
        "city": ["Zürich", "Köln, Süd", "Málaga", "Zürich"],
        "group": ["NA", "EU", "None", "NA"],
        "age": [34, 41, 29, 55],
        "income": [52300.5, 1200.25, np.nan, -830.75],
    }
)
TEXT = CLEAN.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()


@pytest.fixture
def table(tmp_path):
    def read_bytes(content, **stated):
        path = tmp_path / "loans.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, TableFormat(**stated))

    return read_bytes


def saved(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return saved(book.save)


GRID = [list(CLEAN.columns), *CLEAN.astype(object).where(CLEAN.notna(), None).to_numpy().tolist()]
VARIANTS = {
    "clean": TEXT,
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "pipes": CLEAN.to_csv(index=False, sep="|"),
    "semicolons": CLEAN.to_csv(index=False, sep=";"),
    "decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "separator hint": "sep=;\n" + CLEAN.to_csv(index=False, sep=";"),
    "all quoted": CLEAN.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "windows": TEXT.replace("\n", "\r\n").encode(),
    "old mac": TEXT.replace("\n", "\r"),
    "decomposed accents": TEXT.replace("ü", "u\u0308"),
    "titles": "Loans, by city\nExported 2024-05-01\n\n" + TEXT,
    "padded titles": "Loans,,,\nExported,2024-05-01,,\n,,,\n" + TEXT,
    "comments": "# made by a script\n# a, b\n" + TEXT,
    "blank lines": "\n".join(["", HEADER, "", LINES[0], "   ", *LINES[1:], "", ""]),
    "no last newline": TEXT.rstrip(),
    "spaces": "\n".join(line.replace(",", " , ").replace("n ,  S", "n, S") for line in [HEADER, *LINES]),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "trailing separators on rows": "\n".join([HEADER, *(line + "," for line in LINES)]),
    "empty first column": "\n".join("," + line for line in [HEADER, *LINES]),
    "pandas index": CLEAN.to_csv(),
    "fenced": f"```csv\n{TEXT}```\n",
    "total": TEXT + "Total,,159,52670\n",
    "gap spelled": CLEAN.to_csv(index=False, na_rep="N/A"),
    "grouped thousands": TEXT.replace("52300.5", '"52,300.5"').replace("1200.25", '"1,200.25"'),
    "european thousands": CLEAN.to_csv(index=False, sep=";", decimal=",").replace("52300", "52.300"),
    "spaced thousands": TEXT.replace("52300.5", "52\u00a0300.5").replace("-830", "\u2212830"),
    "accounting": TEXT.replace("52300.5", '"$52,300.50"').replace("-830.75", "($830.75)"),
    "gzip": gzip.compress(TEXT.encode()),
    "parquet": saved(CLEAN.astype({"group": "category"}).set_axis([5, 3, 9, 1]).to_parquet),
    "gzipped parquet": gzip.compress(saved(CLEAN.to_parquet)),
    "xlsx": workbook(loans=GRID),
    "xlsx with a title": workbook(loans=[[None, "Loans"], [], *([None, *row] for row in GRID)]),
    "json lines": CLEAN.to_json(orient="records", lines=True),
    "json array": CLEAN.to_json(orient="records", indent=2),
    "npz": saved(lambda file: np.savez(file, **{name: np.array(CLEAN[name].tolist()) for name in CLEAN})),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_table(table, variant):
    pd.testing.assert_frame_equal(table(VARIANTS[variant]).frame(), CLEAN)


MATRIX = np.array([[0.5, -1.25, 3.0], [2.5, 1e-9, 4.0], [7.125, 8.0, -9.5]])


@pytest.mark.parametrize(
    "content",
    [
        saved(lambda file: np.save(file, MATRIX)),
        saved(lambda file: np.save(file, np.asfortranarray(MATRIX).astype(">f8"))),
        saved(lambda file: np.savez_compressed(file, MATRIX)),
        saved(lambda file: np.savetxt(file, MATRIX)),
        saved(lambda file: np.savetxt(file, MATRIX, fmt="%16.10f", header="x y z")),
        saved(lambda file: np.savetxt(file, MATRIX, delimiter=",", header="x,y,z")),
        saved(lambda file: np.savetxt(file, MATRIX, delimiter=";")).replace(b".", b","),
        pd.DataFrame(MATRIX).to_csv(index=False),
        pd.DataFrame(MATRIX).to_csv(),
        saved(pd.DataFrame({"embedding": list(MATRIX)}).to_parquet),
        "\n".join(json.dumps({"embedding": row}) for row in MATRIX.tolist()),
        "\n".join(map(json.dumps, MATRIX.tolist())),
        json.dumps(MATRIX.tolist()),
    ],
    ids=range(13),
)
def test_a_bare_matrix_keeps_every_row(table, content):
    np.testing.assert_array_equal(table(content).numbers(), MATRIX)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("score\n0,5\n1,25\n", [0.5, 1.25]),
        ("score\n3\n3\n0,5\n", [3, 3, 0.5]),
        ("My scores\nscore\n1\n2\n3\n4\n5\n", [1, 2, 3, 4, 5]),
        ("score\n12%\n7.5 %\n", [0.12, 0.075]),
        ("score\nTRUE\nfalse\n", [1, 0]),
        ("score\n1.234\n2.500\n", [1.234, 2.5]),
        ("score;other\n1.234;0,5\n2.500;1,5\n", [1234, 2500]),
        ("score;other\n1.234;0.5\n2.500;1.5\n", [1.234, 2.5]),
        ('score,other\n"1,234",0.5\n12,1.5\n', [1234, 12]),
        ("score,2019,2020\n1,2,3\n", [1]),
        ("score,tags\n1,a;b\n2,c;d\n", [1, 2]),
    ],
)
def test_numbers_are_read_by_the_evidence_in_the_file(table, content, expected):
    assert table(content).numbers(["score"])[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("content", "message", "stated", "first_cell"),
    [
        (
            'a,b\n"52,300",1\n12,2\n',
            r'row 0 \(line 2\), column "a": "52,300".*\n.*--decimal',
            {"decimal": "point"},
            52300,
        ),
        ("a;b\n1.234;1\n12;2\n", "--decimal", {"decimal": "comma"}, 1234),
        ("a\tb\n1.169\t1\n5.951\t1\n2.096\t1\n708\t2\n", "--decimal", {"decimal": "comma"}, 1169),
        ("0,1\n1,0\n1,1\n", "--header-line", {"header_line": 0}, 0),
        ("a,,c\n1,2,3\n", "column 2 has values but no name", {"header_line": 1}, 1),
        ("a,b\n1,1\n2,1\noops,1\n", r'row 2 \(line 4\), column "a".*"oops"', {"text": ("a",)}, "1"),
        (workbook(first=[["a"], [1]], second=[["a"], [2]]), '"first", "second"', {"sheet": "Second"}, 2),
        (saved(lambda file: np.savez(file, a=MATRIX, b=-MATRIX)), "--sheet", {"sheet": "b"}, -0.5),
    ],
    ids=range(8),
)
def test_an_ambiguous_file_names_the_option_that_settles_it(table, content, message, stated, first_cell):
    with pytest.raises(InputError, match=message):
        table(content).frame()
    assert table(content, **stated).frame().iloc[0, 0] == first_cell


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", 'two columns are named "a"'),
        ("a,b,c\n1,2,3\n4,5,6\n7,8\n", "line 4: found 2 cells where the table has 3"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: found 3 cells"),
        ("a,b\n1,2\nsubheading\n6,7\n", "line 3: found 1 cell"),
        ('a,b\n1,x\n2,"open\n3,y\n', "line 3: a quote opens"),
        ("a,b\n1,inf\n2,3.5\n", "row 0 .*finite"),
        ('{"a": 1}\n{"a": \n', "line 2: not valid JSON"),
        ('{"a": [1, 2]}\n{"a": [1]}\n', "row 1 .*found 1 numbers"),
        (b"GIF89a\0\0\0", "binary data"),
        (VARIANTS["gzip"][:-12], "cut short"),
        (VARIANTS["parquet"][:-12], "Parquet"),
        (VARIANTS["xlsx"][:-30], "cut short"),
        (saved(lambda file: np.save(file, MATRIX))[:-8], "cut short"),
        (saved(lambda file: np.save(file, np.array([{}]))), "pickled"),
        (saved(lambda file: np.save(file, np.zeros((2, 2, 2)))), r"shape \(2, 2, 2\)"),
    ],
    ids=range(17),
)
def test_a_broken_file_is_refused_with_its_cause(table, content, message):
    with pytest.raises(InputError, match=f"(?s)loans.dat.*{message}"):
        table(content).frame()


def test_columns_are_found_in_any_case_and_a_misspelt_one_gets_the_nearest(table):
    loans = table("Annual Income,Age\n1,2\n")
    assert loans.find("annual_income") == "Annual Income"
    with pytest.raises(InputError, match='Did you mean "Annual Income"'):
        loans.find("anual income")


def test_a_flaw_in_an_unused_column_stops_nothing(table):
    loans = table('id,a,b\n007,1,"1,234"\n08,2,\n9,3,oops\n')
    assert loans.numbers(["a"]).tolist() == [[1], [2], [3]]
    assert loans.labels("id").tolist() == ["007", "08", "9"]


def test_years_are_a_header(table):
    assert table("2019,2020\n1.5,2\n").frame().to_dict("list") == {"2019": [1.5], "2020": [2]}


def test_a_gap_is_named_where_numbers_are_needed(table):
    with pytest.raises(InputError, match=r'row 2 \(line 4\), column "income".*empty cell'):
        table(TEXT).numbers(["age", "income"])


@pytest.mark.parametrize("variant", ["titles", "total", "pandas index"])
def test_nothing_is_skipped_or_guessed_in_silence(table, variant):
    with pytest.warns(SeatrialWarning, match="skipped|left out"):
        table(VARIANTS[variant])


def test_chunks_join_to_the_whole_even_across_quoted_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 90)
    notes = ["plain" if row % 7 else 'two\n"lines"' for row in range(200)]
    expected = pd.DataFrame({"x": np.arange(200) + 0.5, "note": notes})
    expected.to_csv(tmp_path / "long.csv", index=False)
    chunks = list(read_chunks(tmp_path / "long.csv"))
    assert len(chunks) > 10
    pd.testing.assert_frame_equal(pd.concat(chunk.frame() for chunk in chunks), expected)
    assert "row 199 (line 230)" in read_table(tmp_path / "long.csv").place(199)


@given(
    st.lists(st.lists(st.sampled_from(["", " ", "a", "é", '"', ",", "\n", "1"]), max_size=4), min_size=2, max_size=24),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([12, 40, 1 << 20]),
)
@settings(max_examples=150)
def test_each_row_has_the_cells_and_the_line_that_the_csv_module_wrote(tmp_path_factory, pieces, quoting, block_size):
    rows = [["first", "row"], *(["".join(left), "".join(right)] for left, right in pairwise(pieces))]
    text, lines = io.StringIO("q,r\n"), []
    text.seek(0, io.SEEK_END)
    for row in rows:
        lines.append(text.getvalue().count("\n") + 1)
        csv.writer(text, quoting=quoting, lineterminator="\n").writerow(row)
    (path := tmp_path_factory.getbasetemp() / "quoted.csv").write_text(text.getvalue(), encoding="utf-8")
    with mock.patch.object(source, "BLOCK_CHARACTERS", block_size):
        found = read_table(path, TableFormat(separator=",", header_line=1))
    assert list(zip(found.values("q"), found.values("r"), strict=True)) == [
        tuple(cell.strip() or None for cell in row) for row in rows
    ]
    assert all(re.search(rf"\(line {line}\b", found.place(row)) for row, line in enumerate(lines))


def test_a_wide_table_is_found_under_many_titles(table):
    expected = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 700))).add_prefix("x")
    pd.testing.assert_frame_equal(table("A title, again\n" * 25 + expected.to_csv(index=False)).frame(), expected)


def test_input_past_a_limit_is_refused(table, monkeypatch, tmp_path):
    header = saved(
        lambda file: np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 99)}
        )
    )
    with pytest.raises(InputError, match="over the limit"):
        table(header)
    with zipfile.ZipFile(tmp_path / "vast.xlsx", "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", '<worksheet><dimension ref="A1:XFD1048576"/>')
    with pytest.raises(InputError, match="cells is over the limit"):
        read_table(tmp_path / "vast.xlsx")
    with pytest.raises(InputError, match="has a line of over"):
        table(gzip.compress(b"1" * (source.MAX_LINE * 2), 1))
    monkeypatch.setattr(read, "MAX_CELLS", 10)
    with pytest.raises(InputError, match="16 cells is over the limit of 10"):
        table(TEXT)


@pytest.mark.parametrize("orient", ["records", "columns", "split"])
def test_json_on_one_line_is_not_held_to_the_limit_of_a_line(table, monkeypatch, orient):
    monkeypatch.setattr(source, "MAX_LINE", 9)
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 9)
    assert table(CLEAN.to_json(orient=orient)).frame()["age"].tolist() == [34, 41, 29, 55]


def test_json_lines_of_lists_are_not_held_to_the_limit_of_an_array(table, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT", 9)
    assert table("[1, 2]\n[3, 4]\n[5, 6]\n").numbers().tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_minus_after_decimals_is_a_sign_and_after_a_whole_number_is_not(table):
    frame = table("sum,band\n12.50-,65-\n3.25,18-\n0.75-,65-\n").frame()
    assert frame.to_dict("list") == {"sum": [-12.5, 3.25, -0.75], "band": ["65-", "18-", "65-"]}


def test_an_ods_sheet_whose_empty_cells_reach_its_edge_is_read(table):
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    empty = '<table:table-cell table:number-columns-repeated="1023"/>'
    rows = "".join(f"<table:table-row>{cell.format(value)}{empty}</table:table-row>" for value in (1.5, 2.5))
    rows += f'<table:table-row table:number-rows-repeated="1048574">{empty}</table:table-row>'
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<office:body><table:table table:name="a">{rows}</table:table></office:body>')
    assert table(file.getvalue()).numbers().tolist() == [[1.5], [2.5]]


WORDS = st.text("abé ,;\t\"'|\n", min_size=0, max_size=6).map(lambda middle: f"w{middle}z")


@given(
    st.lists(
        st.tuples(WORDS, st.floats(allow_nan=False, allow_infinity=False), st.integers(-(10**12), 10**12)),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
@settings(max_examples=150)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, encoding):
    path, rows = tmp_path_factory.getbasetemp() / "round-trip.csv", [*rows, ("last", 0.5, 1)]
    with path.open("w", encoding=encoding, newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows([("word", "real", "whole"), *rows])
    found = read_table(path, TableFormat(encoding=None if encoding.startswith("utf-8") else encoding))
    assert list(zip(found.labels("word"), *found.numbers(["real", "whole"]).T, strict=True)) == rows


@given(
    st.sampled_from(list(VARIANTS.values())),
    st.lists(
        st.tuples(
            st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"#", b"["])
        ),
        min_size=1,
        max_size=4,
    ),
)
@settings(max_examples=300)
def test_a_damaged_file_is_read_or_refused_but_never_a_crash(tmp_path_factory, content, edits):
    damaged = bytearray(content.encode() if isinstance(content, str) else content)
    for share, length, replacement in edits:
        start = int(share * len(damaged))
        damaged[start : start + length] = replacement
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(damaged)
    with suppress(InputError):
        found = read_table(path)
        assert len(found.frame()) == len(found) > 0


PAIR = {"name": ["ann", "bo", "cy"], "score": [0.5, 1.5, 2.5]}
CODE = "int a;\nint b;\nint c;\nint d;\nint e;\nend"
EXPORTS = {
    "R write.table": ('"name" "score"\n"1" "ann" 0.5\n"2" "bo" 1.5\n"3" "cy" 2.5\n', PAIR),
    "R write.table with tabs": ("name\tscore\n1\tann\t0.5\n2\tbo\t1.5\n3\tcy\t2.5\n", PAIR),
    "R, first value missing": ("x\nNA\n1\n2\n3\n4\n", {"x": [None, 1, 2, 3, 4]}),
    "psql": (" name | score\n------+-------\n ann  |   0.5\n bo   |   1.5\n cy   |   2.5\n(3 rows)\n\n", PAIR),
    "psql, one column": (" n\n---\n 1\n 2\n(2 rows)\n", {"n": [1, 2]}),
    "sqlcmd": ("name,score\n----,-----\nann,0.5\nbo,1.5\ncy,2.5\n\n(3 rows affected)\n", PAIR),
    "mysql": ("+---+---+\n| name | score |\n+---+---+\n| ann | .5 |\n| bo | 1.5 |\n| cy | 2.5 |\n+---+---+\n", PAIR),
    "markdown": ("| name | score |\n|:---|---:|\n| ann | 0.5 |\n| bo | 1.5 |\n| cy | 2.5 |\n", PAIR),
    "spark": ('q,n\n"say \\"hi\\", twice",1\nbye,2\n', {"q": ['say "hi", twice', "bye"], "n": [1, 2]}),
    "unquoted tabs": ('q\tn\n"Hi" she said\t1\nbye\t2\n', {"q": ['"Hi" she said', "bye"], "n": [1, 2]}),
    "to_json": (pd.DataFrame(PAIR).to_json(), PAIR),
    "to_json, indented": (pd.DataFrame(PAIR).to_json(indent=2), PAIR),
    "to_json, split": (pd.DataFrame(PAIR).to_json(orient="split"), PAIR),
    "to_json, table": (pd.DataFrame(PAIR).to_json(orient="table", index=False), PAIR),
    "saved with its index twice": ("Unnamed: 0.1,Unnamed: 0,x\n0,0,5\n1,1,6\n", {"x": [5, 6]}),
    "no header, a gap first": ("NA,1.5\n2,3.5\n", {"0": [None, 2], "1": [1.5, 3.5]}),
    "no header, words first": ("the,0.5,0.25\nof,1.5,2.5\n", {"0": ["the", "of"], "1": [0.5, 1.5], "2": [0.25, 2.5]}),
    "numbered columns": ("word,0,1\nthe,0.5,2.5\n", {"word": ["the"], "0": [0.5], "1": [2.5]}),
    "an indented table": (
        workbook(a=[[None, "x", "y"], [None, "a", 1], [None, "b", 2]]),
        {"x": ["a", "b"], "y": [1, 2]},
    ),
}
FRAMES = {
    "code in cells": {"id": [1, 2], "prompt": [CODE, CODE + "!"]},
    "a last prompt of two lines, unlabelled": {"prompt": ["hi", "yo", "two\nlines"], "label": ["a", "b", None]},
    "a last prompt, unlabelled": {"prompt": ["hi", "how are you", "tell me more"], "label": ["a", "b", None]},
    "a last sentence under words": {"prompt": ["hi", "tell me more"], "label": ["a", None]},
    "a last heading, unlabelled": {"prompt": ["# A", "hi", "# B"], "label": ["a", "b", None]},
    "a last name of two words": {"city": ["Oslo", "Rome", "New York"], "score": [0.5, 1.5, None]},
    "a last word that is sum": {"word": ["add", "sum"], "kind": ["verb", "noun"]},
    "one column with semicolons": {"prompt": ["stop; look", "think; then write", "hello", "a; b"]},
    "one column of several lines": {"prompt": ["one\ntwo", "three\n\nfour", "five"]},
}


def cells_of(found):
    frame = found.frame()
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


@pytest.mark.parametrize("export", EXPORTS)
def test_another_tools_export_is_read_as_it_was_meant(table, export):
    content, expected = EXPORTS[export]
    assert cells_of(table(content)) == expected


@pytest.mark.filterwarnings("error::seatrial.SeatrialWarning")
@pytest.mark.parametrize("frame", FRAMES)
def test_text_and_sparse_tables_keep_every_row_and_raise_no_alarm(table, frame):
    assert cells_of(table(pd.DataFrame(FRAMES[frame]).to_csv(index=False))) == FRAMES[frame]


@pytest.mark.parametrize(
    ("content", "expected"),
    [('"two\nlines",1\nb,2\n', {"0": ["two\nlines", "b"], "1": [1, 2]}), ("1,\n2,3\n", {"0": [1, 2], "1": [None, 3]})],
)
def test_a_table_said_to_have_no_header_keeps_its_first_row(table, content, expected):
    assert cells_of(table(content, header_line=0)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("q1,0\nq2,1\nq3,0\n", "could be the columns' names or the first row"),
        ('n\tq\n1\t"Hi\n2\tplain\n3\t5" tall\n4\tlast\n', "line 2: a quote opens"),
        ('"a,b\n1,2\n', "line 1: a quote opens"),
        ("id,score\n1,0,5\n2,0,7\n", "line 2: found 3 cells"),
    ],
)
def test_no_row_is_lost_to_a_guess(table, content, message):
    with pytest.raises(InputError, match=message):
        table(content)


def test_a_lists_entries_do_not_replace_a_column_of_the_same_name(table):
    with pytest.raises(InputError, match='"size_1" is a column and an entry of "size"'):
        table('{"size_1": 7, "size": [1, 2]}\n{"size_1": 8, "size": [3, 4]}\n').frame()
