"""Small files that would unpack past a limit, here a lowered one, are refused before their rows are kept."""

import gzip
import io
import os
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seatrial import InputError
from seatrial.io.records import read_records
from seatrial.io.tables import columnar, delimited, read, read_table, source, workbooks

TEXTS = ["x" * 10_000] * 200


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pa.array(TEXTS), {"store_schema": False}),
        (pa.array([None] * 300 + ["short", *TEXTS]), {}),
        (pa.array(TEXTS).dictionary_encode(), {}),
        (pa.array([[text] for text in TEXTS]), {}),
        (pa.array([{"text": text} for text in TEXTS]), {}),
        (pa.array(TEXTS), {"use_dictionary": False, "compression": "zstd"}),
        (pa.array(TEXTS), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (pa.array([text.encode() for text in TEXTS], pa.binary(10_000)), {}),
    ],
    ids=["dictionary", "gaps first", "categories", "lists", "records", "compressed", "prefixes", "fixed width"],
)
def test_parquet_is_measured_before_its_first_block(tmp_path, monkeypatch, column, options):
    pq.write_table(pa.table({"note": column}), path := tmp_path / "notes.parquet", **options)
    monkeypatch.setattr(columnar, "MAX_MEMORY", 2_100_000)
    assert len(read_table(path)) == len(column)
    monkeypatch.setattr(columnar, "MAX_MEMORY", 1_900_000)
    with path.open("rb") as stream, pytest.raises(InputError, match="over the limit of 1,900,000"):
        next(columnar.parquet_blocks(stream, "notes", whole=True))


@pytest.fixture
def pipe():
    reader, writer = os.pipe()

    def holding(content):
        os.write(writer, content)
        os.close(writer)
        return Path(f"/dev/fd/{reader}")

    yield holding
    os.close(reader)


def test_records_are_read_from_a_piped_table(pipe):
    assert [each.text("prompt") for each in read_records(pipe(b"prompt,n\nhi,1\nbye,2\n"))] == ["hi", "bye"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pipe_is_held_to_the_limit_packed_or_not(pipe, monkeypatch, pack):
    monkeypatch.setattr(source, "MAX_BYTES", 1_000)
    with pytest.raises(InputError, match="bytes is over the limit of 1,000"):
        read_table(pipe(pack(b"a,b\n" + b"1,2\n" * 300)))


@pytest.mark.parametrize(
    "row", ["1,2\n", '1,"a\nb ""c""\n\nd"\n', "1,2\r\n\r\n", '1,5" tall\n', '{"a": 1, "b": "\\""}\n\n']
)
def test_cells_are_counted_without_parsing(tmp_path, monkeypatch, row):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 97)
    (path := tmp_path / "rows.dat").write_bytes((("" if "{" in row else "a,b\n") + row * 200).encode())
    monkeypatch.setattr(read, "MAX_CELLS", 400)
    assert len(read_table(path)) == 200
    monkeypatch.setattr(read, "MAX_CELLS", 50)
    with pytest.raises(InputError, match="400 cells is over the limit of 50"):
        read_table(path)


def test_records_that_share_no_keys_count_as_the_table_that_they_make(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 0)
    monkeypatch.setattr(read, "MAX_CELLS", 399)
    (path := tmp_path / "keys.jsonl").write_text("".join(f'{{"key{row}": 1}}\n' for row in range(20)))
    with pytest.raises(InputError, match="400 cells is over"):
        read_table(path)


@pytest.mark.parametrize(("limit", "unit"), [("MAX_LINE", "characters"), ("_MAX_ROW_LINES", "lines")])
def test_a_row_that_never_ends_is_refused_by_its_line(tmp_path, monkeypatch, limit, unit):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 20)
    monkeypatch.setattr(delimited, limit, 100)
    (path := tmp_path / "open.csv").write_text("a,b\n1,2\n" + '"x\ny",' * 200)
    with pytest.raises(InputError, match=f"line 3: .* {unit} in a row is over the limit of 100"):
        read_table(path)


def test_a_text_that_a_workbook_stores_once_counts_for_each_cell(monkeypatch):
    cells = "".join(f'<row r="{row}"><c r="A{row}" t="s"><v>1</v></c></row>' for row in range(1, 101))
    repeated = '<table:table-row table:number-rows-repeated="100"><table:table-cell office:value-type="string">'
    text = "x" * 1_000
    monkeypatch.setattr(workbooks, "MAX_MEMORY", 99_999)
    for members in (
        {"xl/sharedStrings.xml": f"<sst><si/><si><t>{text}</t></si></sst>", "xl/worksheets/sheet1.xml": cells},
        {"content.xml": f"{repeated}{text}</table:table-cell></table:table-row>"},
    ):
        with zipfile.ZipFile(io.BytesIO(), "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
            with pytest.raises(InputError, match="100,000 bytes in memory is over"):
                workbooks.measure_sheets(archive, "book")


def test_a_sheets_cells_are_counted_though_they_do_not_name_their_places(monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_CELLS", 99)
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", "<row><c><v>1</v></c></row>" * 100)
        with pytest.raises(InputError, match="100 cells is over the limit of 99"):
            workbooks.measure_sheets(archive, "book")
