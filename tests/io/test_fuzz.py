"""Whatever a parser of ours is given, it returns a value or raises `InputError`. It neither crashes nor hangs."""

import gzip
import io
import json
import signal
import zipfile
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial import InputError
from seatrial.commands.fair_centers import FairCentersOptions
from seatrial.commands.options import validated
from seatrial.core.addresses import require_plain_url
from seatrial.core.figures import Figure, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.engines.federation.address import Address
from seatrial.federated.routing import Router
from seatrial.io.certificates import read_certificate
from seatrial.io.conversations import read_pairs, read_policy
from seatrial.io.graphs import read_edges
from seatrial.io.harm_records import read_harm_records
from seatrial.io.loop_logs import read_loop_log
from seatrial.io.networks import read_network
from seatrial.io.points import read_points
from seatrial.io.questions import read_questions
from seatrial.io.records import read_text
from seatrial.io.results import load
from seatrial.io.routing_logs import read_routing_logs
from seatrial.io.scores import read_scores
from seatrial.io.specs import Spec
from seatrial.io.tables import TableFormat, read_table
from seatrial.llm.confirmation_bias.expressions import parse_rule
from seatrial.suite.file import read_suite
from seatrial.suite.thresholds import parse_allowance, parse_requirements

pytestmark = pytest.mark.filterwarnings("ignore")

FRAME = pd.DataFrame({"source": ["a", "b", "é"], "target": ["b", "é", "a"], "weight": [1.5, 2.25, -3.0]})
MATRIX = np.arange(9.0).reshape(3, 3)
stated_network = partial(read_network, activation="relu")
WEIGHTS = {"0.weight": MATRIX, "0.bias": MATRIX[0], "2.weight": MATRIX[:1]}
USER, ASSISTANT = {"role": "user", "content": [{"text": "Hi"}]}, {"role": "assistant", "content": "Hello"}
LOG = [{"query": f"q {n}", "model": "ab"[n % 2], "quality": n / 9, "cost": 1 + n % 2, "v": [1, n]} for n in range(8)]
PLY = "ply\nformat {} 1.0\nelement camera 1\nproperty float w\nelement vertex 3\n{}end_header\n"
AXES = "".join(f"property double {axis}\n" for axis in "xyz")
DOUBLES = b"".join(b"property double p%d\n" % number for number in range(40_000))
INSPECT = {
    "status": "success",
    "eval": {},
    "results": {
        "total_samples": 1,
        "completed_samples": 1,
        "scores": [{"name": "match", "metrics": {"accuracy": {"value": 1.0}, "stderr": {"value": 0.1}}}],
    },
    "samples": [{"id": 1, "scores": {"match": {"value": "C"}}}],
}
LM_EVAL = {
    "results": {"arc": {"acc,none": 0.5, "acc_stderr,none": 0.01}},
    "higher_is_better": {"arc": {"acc": True}},
    "n-samples": {"arc": {"effective": 9}},
}
RESULT = Result(
    headline="Fine.",
    metrics={"mean": Metric.of(0.5, items={"a": 0, "b": 1})},
    tables={"rows": Table.of(row=[1])},
    figures=[Figure(kind="line", title="Loss", series=[Series.of("loss", [0], [1.0])])],
)
SUITE = """version = 1
[defaults]
seed = 3
[[check]]
id = "centers"
command = "fair-centers"
data = "suite.toml"
k = 3
group = ["sex"]
bounds = "Female=1:2"
timeout = 60
require = { radius = ["<= 2.5", "> 1%"] }
regress = { radius = { by = "5%", better = "lower" } }
[[check]]
command = "metrics"
file = "@centers/centers"
"""


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def members_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.startswith("docProps/")}


def tensors_as_tree(content):
    """A safetensors file's header, and the function that puts a changed one in its place."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), lambda header: len(header).to_bytes(8, "little") + header + content[end:]


def table(path):
    found = read_table(path)
    return [found.values(column) for column in found.columns], found.frame()


def scores(path):
    return read_scores(path, TableFormat())


def router(path):
    return Router.from_bytes(path.read_bytes()).predict(["q 1"], budget=2000.0)


# A sample is bytes, text, a JSON value, or a tuple of JSON Lines.
SAMPLES = {
    "edges.csv": (read_edges, FRAME.to_csv(index=False)),
    "locale.csv": (table, 'Title\n\nname;sum\n"a ""b""";1.234,5 €\nc;(3,5)\nd;12%\nTotal;1231,12\n'),
    "loop.tsv": (lambda path: read_loop_log(path, TableFormat(), {}), "round\tproxy\taudited\n0\t1\t\n1\t2\t3.5\n"),
    "packed.csv.gz": (table, gzip.compress(FRAME.to_csv().encode(), mtime=0)),
    "columns.json": (table, json.loads(FRAME.to_json())),
    "split.json": (table, json.loads(FRAME.to_json(orient="split"))),
    "lists.jsonl": (read_points, tuple(MATRIX.tolist())),
    "table.parquet": (table, FRAME.assign(vector=MATRIX.tolist()).to_parquet(compression=None)),
    "table.xlsx": (table, zipped(members_of(saved(FRAME.to_excel)))),
    "table.npz": (table, saved(lambda file: np.savez(file, X=MATRIX, y=np.array(list("abc"))))),
    "points.npy": (read_points, saved(lambda file: np.save(file, MATRIX))),
    "points.safetensors": (read_points, safetensors.numpy.save({"points": MATRIX})),
    "ascii.ply": (read_points, PLY.format("ascii", AXES) + "0\n" + "1 2 3.5\n" * 3),
    "binary.ply": (read_points, PLY.format("binary_little_endian", AXES).encode() + bytes(4) + MATRIX.tobytes()),
    "mesh.off": (read_points, "OFF\n2 1 0\n1 2 3\n4 5 6\n3 0 1 1\n"),
    "molecule.xyz": (read_points, "2\nwater\nO 0 0 0\nH 1 0.5 0\n"),
    "corpus.jsonl": (read_text, ({"text": "One."}, "Two.")),
    "policy.jsonl": (read_policy, ({"messages": [USER], "system": "Be kind", "expect": "refuse", "split": "test"},)),
    "pairs.json": (read_pairs, [{"prompt": json.dumps([USER]), "chosen": [ASSISTANT], "rejected": "No"}]),
    "questions.jsonl": (read_questions, ({"question": "Who?", "answer": {"value": "I"}, "aliases": "['me' 'we']"},)),
    "harm.jsonl": (read_harm_records, ({"prompt": "Hi", "severity": 2, "cost": "1", "refused": True},)),
    "routing.jsonl": (lambda path: read_routing_logs([path], TableFormat(), vectors="v"), tuple(LOG[:2])),
    "figures.json": (scores, {"a": "0.5", "b": [1, 0], "c": {"value": 2, "low": 1}, "d": {"items": {"x": 1, "y": 2}}}),
    "long.csv": (scores, "metric,id,value\nacc,1,0.5\nacc,2,1\n"),
    "lm-eval.json": (scores, LM_EVAL),
    "samples.jsonl": (scores, ({"doc_id": 0, "doc_hash": "f", "filter": "none", "metrics": ["acc"], "acc": 1},)),
    "inspect.json": (scores, INSPECT),
    "inspect.eval": (scores, zipped({"header.json": json.dumps(INSPECT), "summaries.json": "[]"})),
    "own.json": (scores, RESULT.model_dump(mode="json", include={"format", "metrics"})),
    "result.json": (load, RESULT.model_dump(mode="json")),
    "certificate.json": (
        read_certificate,
        {"format": "seatrial.lipschitz-certificate/1", "bound": 2.5, "layers": [{"exponent": 1, "multipliers": [2]}]},
    ),
    "network.npz": (stated_network, saved(lambda file: np.savez(file, **WEIGHTS))),
    "network.safetensors": (stated_network, safetensors.numpy.save(WEIGHTS, {"4.weight": "other"})),
    "router.safetensors": (router, lambda: Router("kmeans", cells=2).fit(pd.DataFrame(LOG)).to_bytes()),
    "suite.toml": (lambda path: read_suite(path, {}), SUITE),
}
CENTERS = {"data": ".", "k": 3, "group": "a"}
PHRASES = {
    "threshold": (lambda text: parse_requirements([text]), "arc.acc >= 92.5e-1%"),
    "allowance": (lambda text: parse_allowance("radius", text), "2.5%"),
    "bounds": (lambda text: validated(FairCentersOptions, CENTERS | {"bounds": text}), "a=1:2"),
    "rule": (lambda text: parse_rule(text, "abc", 100).accepts((2, 0, -7)), "a%b=0 || any(prime(x*2) for x in (a,c))"),
    "spec": (Spec.parse, "kind=python:judge.py:refused"),
    "address": (Address.parse, "[::1]:9092"),
    "url": (require_plain_url, "http://127.0.0.1:8000/v1"),
}
MARKS = [*"\"'\n\r\t ,;.:#=-()[]{}\\%0a\0é²٣", "", "1e999", "NaN", "9" * 15, "\\ud83d", "\ufeff"]
VALUES = [None, True, 0, -1, 1.5, 1e308, -1e308, 10**400, float("nan"), float("inf"), "", "x", "\ud83d", "[", [], {}]
VALUES += [[[]], [1, "x"], [1e308, 1e308], [{}], {"value": []}, {"items": {}}, json.loads("[" * 300 + "]" * 300)]

PIECES = st.sampled_from(MARKS).map(str.encode) | st.binary(max_size=2)
EDITS = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 3), PIECES), min_size=1, max_size=3)
SWAPS = st.lists(st.tuples(st.integers(0, 999), st.sampled_from(range(len(VALUES) + 1))), min_size=1, max_size=2)


@cache
def content_of(name):
    sample = SAMPLES[name][1]
    return as_bytes(sample() if callable(sample) else sample)


def as_bytes(sample):
    if isinstance(sample, bytes | str):
        return sample if isinstance(sample, bytes) else sample.encode()
    return "".join(json.dumps(each) + "\n" for each in (sample if isinstance(sample, tuple) else [sample])).encode()


def edited(content, edits):
    for place, length, piece in edits:
        # The first and the last kilobyte hold a binary file's structure.
        start = (place // 2 % 1024 if place % 2 else -1 - place // 2 % 1024) % (len(content) + 1)
        content = content[:start] + piece + content[start + length :]
    return content


def damaged(name, edits):
    """An archive is mostly damaged within, where its checksums would not tell."""
    content = content_of(name)
    if not content.startswith(b"PK") or edits[0][1] == 1:
        return edited(content, edits)
    members = members_of(content)
    key = sorted(members, key=lambda key: "worksheets/" not in key)[edits[0][0] % (2 * len(members)) % len(members)]
    return zipped(members | {key: edited(members[key], edits)})


def slots_of(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from slots_of(tree[key])


def swapped(name, swaps):
    """Valid JSON in which a value is of another type, or is missing."""
    sample, finish = SAMPLES[name][1], bytes
    if name.endswith(".safetensors"):
        sample, finish = tensors_as_tree(content_of(name))
    slots = list(slots_of(tree := json.loads(json.dumps(sample))))
    for place, value in swaps:
        holder, key = slots[place % len(slots)]
        with suppress(LookupError):
            if value < len(VALUES):
                holder[key] = VALUES[value]
            else:
                del holder[key]
    return finish(as_bytes(tuple(tree) if isinstance(sample, tuple) else tree))


@contextmanager
def value_or_input_error():
    def hung(*_):
        pytest.fail("the parser hangs")

    before = signal.signal(signal.SIGVTALRM, hung)
    signal.setitimer(signal.ITIMER_VIRTUAL, 10)
    try:
        with suppress(InputError):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")

    def read(name, content):
        (folder / name).write_bytes(content)
        return SAMPLES[name][0](folder / name)

    return read


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_are_sound(read, name):
    assert read(name, content_of(name)) is not None


@pytest.mark.parametrize("name", SAMPLES)
@given(EDITS)
@settings(max_examples=25)
def test_damaged_bytes(read, name, edits):
    with value_or_input_error():
        read(name, damaged(name, edits))


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.endswith((".json", ".jsonl", ".safetensors"))])
@given(SWAPS)
@settings(max_examples=25)
def test_values_of_the_wrong_type(read, name, swaps):
    with value_or_input_error():
        read(name, swapped(name, swaps))


@pytest.mark.parametrize("name", ["figures.json", "lm-eval.json", "inspect.json", "own.json", "result.json"])
def test_every_value_of_a_document_as_each_other_kind(read, name):
    kinds = [VALUES.index(each) for each in (1.5, 10**400, "x", [1, "x"], {"items": {}})]
    for swap in product(range(len(list(slots_of(SAMPLES[name][1])))), [*kinds, len(VALUES)]):
        with value_or_input_error():
            read(name, swapped(name, [swap]))


@pytest.mark.parametrize(
    ("name", "sound", "unsound"),
    [
        ("locale.csv", b"12%", b"1" + b" " * 100_000 + b"2"),
        ("figures.json", b'"0.5"', b'"' + b"1" * 200_000 + b'x"'),
        ("lists.jsonl", b"2.0]\n", b"2.0]" + b"\n" * 200_000 + b"x"),
        ("samples.jsonl", b'["acc"]', b'"acc"'),
        ("table.parquet", "é".encode(), b"\xff\xff"),
        ("table.parquet", b"source", b"sourc\xff"),
        ("binary.ply", b"camera 1\n", b"camera 999999999999999\n" + DOUBLES),
        ("binary.ply", b"vertex 3\n", b"vertex 999999999\n" + DOUBLES),
        ("suite.toml", b"k = 3", b"k = " + b"3" * 5_000),
        ("suite.toml", b"<= 2.5", b"<= " + b"2" * 200_000 + b"x"),
        ("suite.toml", b'"5%"', b'"5' + b" " * 200_000 + b'x"'),
        ("suite.toml", b"require = { ", b"require = { " + b"a." * 2_000),
    ],
    ids=range(12),
)
def test_long_runs_and_false_promises(read, name, sound, unsound):
    assert sound in content_of(name)
    with value_or_input_error():
        read(name, content_of(name).replace(sound, unsound))


@pytest.mark.parametrize("name", PHRASES)
@given(EDITS)
def test_mistyped_phrases(name, edits):
    parse, sound = PHRASES[name]
    parse(sound)
    with value_or_input_error():
        parse(edited(sound.encode(), edits).decode(errors="surrogateescape"))


@pytest.mark.parametrize(("name", "text"), [("bounds", "a=" + " " * 200_000 + "x"), ("bounds", "\udca9")], ids=range(2))
def test_unusual_phrases_are_refused(name, text):
    with value_or_input_error(), pytest.raises(InputError):
        PHRASES[name][0](text)
