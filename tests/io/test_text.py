import gzip

import pytest

from seatrial.core.errors import InputError
from seatrial.io import records as module
from seatrial.io.records import read_text

TEXT = "Un café.\n\nTwo teas."
RECORDS = '{"id": 1, "text": "Un caf\\u00e9."}\n\n"Two teas."\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac.txt", TEXT.replace("\n", "\r").encode()),
        ("packed.txt.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("records.jsonl", RECORDS.encode()),
        ("array.json", '[\n  {"text": "Un café."},\n  "Two teas."\n]'.encode()),
        ("records.JSONL.gz", gzip.compress(RECORDS.encode(), mtime=0)),
    ],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_text(tmp_path / name) == TEXT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b" \n", "holds no text"),
        ("paper.pdf", b"%PDF-1.7", "is a PDF"),
        ("tokens.bin", b"abcd\0\1", "binary data"),
        ("cut.jsonl", b'{"text": "a"}\n{"text": "b', "line 2: expected one whole JSON record"),
        ("chat.jsonl", b'{"prompt": "a"}', 'line 1.*its keys are "prompt"'),
        ("half.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("long.txt", b"a" * 101, "over the limit of 100"),
    ],
)
def test_what_is_not_a_corpus_is_explained(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(module, "MAX_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / name)
