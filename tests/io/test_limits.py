"""Input past each stated limit is refused by a process that may take little time, and 1 GiB beyond its imports."""

import gzip
import json
import subprocess
import sys
import zipfile
import zlib
from itertools import chain
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")

GIB, CPU_SECONDS = 1 << 30, 30
# Runs each call under the cap, and prints its error and the CPU seconds that it took.
CAPPED = f"""
import json, re, resource, sys, time, warnings
from pathlib import Path
import numpy as np, pandas as pd
from seatrial import InputError
from seatrial.data import fair_centers, graph, procrustes
from seatrial.federated import multiview, routing
from seatrial.io import answerers, certificates, detectors, estimators, images, networks, points, records, scores
from seatrial.io.loop_logs import read_loop_log
from seatrial.io.routers import read_router
from seatrial.io.tables import TableFormat, read_table
from seatrial.llm import confirmation_bias
from seatrial.models import lipschitz, margin, shap
from seatrial.suite.file import read_suite

def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)

def log(rows, **distinct):
    columns = {{key: np.arange(rows) % distinct.get(key, 5) for key in ("query", "model", "client")}}
    return pd.DataFrame(columns).astype(str).assign(quality=1.0, cost=1.0)

warnings.simplefilter("ignore")
held = int(re.search(r"VmData:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (held + {GIB}, resource.RLIM_INFINITY))
for line in sys.stdin:
    call, path = json.loads(line)
    started, path = time.process_time(), Path(path)
    resource.setrlimit(resource.RLIMIT_CPU, (int(started) + {CPU_SECONDS}, resource.RLIM_INFINITY))
    try:
        exec(call)
        said = "accepted"
    except Exception as error:
        said = str(error) if isinstance(error, InputError) else "fault: " + type(error).__name__
    print(json.dumps([said, time.process_time() - started]), flush=True)
"""


def sparse(size, start=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(size)

    return write


def repeated(piece, times, start=b""):
    """A small gzip file with a large content."""
    each = max(1, (1 << 20) // len(piece))
    return lambda path: path.write_bytes(gzip.compress(start) + gzip.compress(piece * each) * (times // each + 1))


def holding(content):
    return lambda path: path.write_text(content())


def npy(kind, *shape, packed=False):
    def write(path):
        with (gzip.open if packed else open)(path, "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})

    return write


def claiming(member, size):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, "{}")
            archive.getinfo(member).file_size = size

    return write


def stray_cell(path):
    """A streaming writer does not state the sheet's extent."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in chain([["a"], [1]], [[]] * 9_000, [[None] * 16_000 + [1]]):
        sheet.append(row)
    book.save(path)


def repeated_ods_cells(path):
    cell = '<table:table-cell office:value-type="float" office:value="1" table:number-columns-repeated="9000"/>'
    rows = f'<table:table-row table:number-rows-repeated="9000">{cell}</table:table-row>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<office:body><table:table table:name="a">{rows}</table:table></office:body>')


def parquet(column, groups):
    def write(path):
        table = pa.table({"a": column()})
        with pq.ParquetWriter(path, table.schema) as writer:
            for _ in range(groups):
                writer.write_table(table)

    return write


def png(path):
    header = b"IHDR" + (9_000).to_bytes(4) * 2 + b"\x08\x02\0\0\0"
    path.write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + zlib.crc32(header).to_bytes(4) + b"\0\0\0\0IDAT")


def names(count):
    return [f"c{number}" for number in range(count)]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow, id=case[0])


TABLE, POINTS, NETWORK = "read_table(path)", "points.read_points(path)", "networks.read_network(path)"
RECORDS, SCORES = "records.read_records(path, lines_as='prompt')", "scores.read_scores(path, TableFormat())"
LOOP_LOG = "read_loop_log(path, TableFormat(), {})"
PLY = b"ply\nformat binary_little_endian 1.0\nelement vertex 90000000\n%bend_header\n" % b"".join(
    b"property float %c\n" % axis for axis in b"xyz"
)
FILES = [
    ("large.csv", sparse(3 * GIB), TABLE, 2 * GIB),
    slow("large.csv.gz", repeated(b"some words " * 9 + b"\n", 30_000_000), TABLE, 2 * GIB),
    slow("cells.csv.gz", repeated(b"1," * 99 + b"2\n", 2_600_000), TABLE, 250_000_000),
    ("short-rows.csv", holding(lambda: "a,b" + "," * 16_000 + "\n" + "1,2\n" * 20_000), TABLE, 250_000_000),
    ("columns.csv", holding(lambda: ",".join(names(100_001))), TABLE, 100_000),
    slow("one-row.csv", holding(lambda: "1.5," * 4_000_000), TABLE, 100_000),
    ("line.csv.gz", repeated(b"1", 40_000_000), TABLE, 16_777_216),
    ("columns.jsonl", holding(lambda: json.dumps(dict.fromkeys(names(100_001), 1))), TABLE, 100_000),
    ("keys.jsonl", holding(lambda: "".join(f'{{"{key}": 1}}\n' for key in names(9_000))), TABLE, 62_500_000),
    slow("array.json.gz", repeated(b'{"a": 1}, ', 28_000_000, b"["), TABLE, 268_435_456),
    slow("cells.parquet", parquet(lambda: pa.nulls(1 << 20, pa.int8()), 240), TABLE, 250_000_000),
    slow(
        "lists.parquet",
        parquet(lambda: pa.FixedSizeListArray.from_arrays(np.zeros(1 << 20), 1024), 513),
        TABLE,
        4 * GIB,
    ),
    ("bytes.npy", npy("<f8", 10**9, 99), TABLE, 2 * GIB),
    ("cells.npy", npy("|u1", 10**6, 251), TABLE, 250_000_000),
    ("large.npz", claiming("a.npy", 3 * GIB), TABLE, 2 * GIB),
    ("stray.xlsx", stray_cell, TABLE, 20_000_000),
    ("repeated.ods", repeated_ods_cells, TABLE, 20_000_000),
    ("points.npy.gz", npy("<f4", 10**8, 9, packed=True), POINTS, 2 * GIB),
    ("scan.ply", sparse(1100 << 20, PLY), POINTS, 250_000_000),
    slow("scan.obj.gz", repeated(b"v 1 2 3\n", 84_000_000), POINTS, 250_000_000),
    slow("corpus.txt.gz", repeated(b"words ", 45_000_000), "records.read_text(path)", 250_000_000),
    slow("long.jsonl.gz", repeated(b'{"a": "' + b"x" * 990 + b'"}\n', 260_000), RECORDS, 250_000_000),
    slow("many.jsonl.gz", repeated(b'{"prompt": "Hi"}\n', 2_000_001), RECORDS, 2_000_000),
    slow("log.json.gz", repeated(b"1, ", 180_000_000, b'{"a": ['), SCORES, 512 << 20),
    ("log.eval", claiming("header.json", GIB), SCORES, 512 << 20),
    ("metrics.csv", holding(lambda: "metric,value\n" + ",1\n".join(names(5_002)) + ",1"), SCORES, 5_000),
    ("arms.csv", holding(lambda: "round,audited,arm\n0,1," + "\n0,1,".join(names(101))), LOOP_LOG, 100),
    ("network.onnx", sparse(3 * GIB), NETWORK, 2 * GIB),
    ("network.npz", claiming("W1.npy", 3 * GIB), NETWORK, 2 * GIB),
    slow("model.skops", claiming("schema.json", 3 * GIB), "estimators.read_estimator(path)", 2 * GIB),
    ("bytes.png", sparse(GIB), "images.ImageFolder(path)[0]", 512 << 20),
    ("pixels.png", png, "images.ImageFolder(path)[0]", 64_000_000),
    ("certificate.json", sparse(GIB), "certificates.read_certificate(path)", 256 << 20),
    ("knowing.json", sparse(GIB), "answerers.read_answerer(path.parent)", 256 << 20),
    ("detector.safetensors", sparse(2 * GIB), "detectors.read_detector(path)", GIB),
    ("router.safetensors", sparse(2 * GIB), "read_router(path, None)", GIB),
    ("suite.toml", sparse(GIB), "read_suite(path, {})", 1 << 20),
]
CALLS = [
    ("procrustes.align(noise(5_000_001, 1), noise(9, 1))", 5_000_000),
    ("procrustes.align(noise(9, 8_193), noise(9, 8_193), point_per='row')", 8_192),
    ("procrustes.align(np.broadcast_to(noise(101), (10**6, 101)), noise(9, 101))", 100_000_000),
    ("fair_centers.FairCenters(2_001).fit(noise(3_000, 2))", 2_000),
    ("fair_centers.FairCenters().fit(noise(501, 2), groups=np.arange(501))", 500),
    ("fair_centers.FairCenters().fit(noise(2_500, 2), groups=np.argwhere(np.ones((50, 50))))", 2_000),
    ("graph.GraphRecovery().fit(noise(9, 10_001))", 10_000),
    ("lipschitz.lipschitz_bound([noise(16_385, 2), noise(2, 16_385)])", 16_384),
    ("margin.max_margin(noise(5_001, 5_001), np.arange(5_001) % 2)", 5_000),
    ("shap.audit('linear', noise(50, 501), np.arange(50) % 2)", 500),
    ("shap.audit('linear', noise(9_000, 2), np.arange(9_000) % 2, rows=5_001)", 5_000),
    slow("routing.Router().fit(log(1_000_001, query=10**7))", 1_000_000),
    ("routing.Router().fit(log(501, model=501))", 500),
    ("routing.Router().fit(log(1_001, client=1_001))", 1_000),
    ("multiview.MultiviewClustering(101).fit([noise(900, 2)] * 2)", 100),
    ("confirmation_bias.measure(confirmation_bias.ReferencePlayer('obedient'), episodes=10_001)", 10_000),
]


class Capped:
    """One process for all calls, started again if a call ends it."""

    def __init__(self):
        self.process = None

    def __call__(self, call, path=Path()):
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-c", CAPPED], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        print(json.dumps([call, str(path)]), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            self.close()
            pytest.fail("the process ran out of memory or time")
        said, seconds = json.loads(answer)
        print(f"{seconds:.2f} CPU s: {path.name or call}")
        return said

    def close(self):
        if self.process:
            self.process.communicate()
        self.process = None


@pytest.fixture(scope="module")
def capped():
    yield (runner := Capped())
    runner.close()


@pytest.mark.parametrize(
    ("name", "write", "call", "limit"),
    [case if hasattr(case, "marks") else pytest.param(*case, id=case[0]) for case in FILES],
)
def test_a_file_past_a_limit_is_refused(capped, tmp_path, name, write, call, limit):
    write(path := tmp_path / name)
    said = capped(call, path)
    path.unlink()
    assert name in said
    assert f" {limit:,}" in said


@pytest.mark.parametrize(("call", "limit"), CALLS)
def test_a_method_refuses_input_past_its_limit(capped, call, limit):
    assert f" {limit:,}" in capped(call).replace(" 5000", " 5,000")
