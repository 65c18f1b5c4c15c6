"""Every reader takes UTF-8 or what the user names, and never guesses."""

import numpy as np
import pytest

from seatrial import InputError
from seatrial.io.documents import read_toml
from seatrial.io.graphs import read_edges
from seatrial.io.points import PointFormat, read_points
from seatrial.io.records import read_records, read_text
from seatrial.io.tables import TableFormat, read_table


def cell(path, stated):
    return read_table(path, stated).labels("city")[0]


def field(path, stated):
    return read_records(path, stated, lines_as="city")[0].text("city")


READERS = {
    "table.csv": ("city,n\nKöln,1\n", cell, "Köln"),
    "table.jsonl": ('{"city": "Köln"}\n{"city": "Bonn"}\n', cell, "Köln"),
    "table.json": ('[{"city": "Köln"}]', cell, "Köln"),
    "records.jsonl": ('{"city": "Köln"}\n', field, "Köln"),
    "records.csv": ("city,n\nKöln,1\n", field, "Köln"),
    "lines.txt": ("Köln\n", field, "Köln"),
    "corpus.txt": ("Köln", lambda path, stated: read_text(path, stated.encoding), "Köln"),
    "edges.csv": ("source,target\nKöln,Bonn\n", read_edges, [("Köln", "Bonn")]),
    "mesh.obj": (
        "# Köln\nv 1 2 3\n",
        lambda path, stated: read_points(path, PointFormat(stated)).values.tolist(),
        [[1, 2, 3]],
    ),
}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", READERS)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, name, encoding):
    text, read, expected = READERS[name]
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=f"(?s){name}.*--encoding.*cp1252.*utf-16"):
        read(path, TableFormat())
    assert read(path, TableFormat(encoding=encoding)) == expected


@pytest.mark.parametrize("name", READERS)
def test_utf_16_that_also_decodes_as_utf_8_is_refused(tmp_path, name):
    text, read, _ = READERS[name]
    (path := tmp_path / name).write_bytes(text.replace("ö", "o").encode("utf-16-le"))
    with pytest.raises(InputError, match=r"(?s)NUL characters.*utf-16-le"):
        read(path, TableFormat())


def test_a_bad_byte_far_into_a_file_is_shown(tmp_path):
    (path := tmp_path / "late.csv").write_bytes(b"city,n\n" + b"Bonn,1\n" * 20_000 + b"K\xf6ln,1\n")
    with pytest.raises(InputError, match=r"K\\xf6ln"):
        read_table(path)


def test_bytes_in_an_array_are_decoded_like_any_text(tmp_path):
    np.savez(path := tmp_path / "rows.npz", city=np.array(["Köln".encode("cp1252")]), n=np.ones(1))
    with pytest.raises(InputError, match="--encoding"):
        read_table(path)
    assert cell(path, TableFormat(encoding="cp1252")) == "Köln"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_toml_is_utf_8_alone(tmp_path, encoding):
    (path := tmp_path / "suite.toml").write_bytes(('a = "ö"' if encoding == "cp1252" else "a = 1").encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_toml(path, "a suite")
