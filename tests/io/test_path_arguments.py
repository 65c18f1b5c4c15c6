"""Every reader takes a file's name as text, or as any path-like object."""

import os
import re
from functools import partial

import pytest

import seatrial
from seatrial import InputError
from seatrial.io.answerers import read_answerer
from seatrial.io.certificates import read_certificate
from seatrial.io.conversations import read_pairs, read_policy, read_prompts
from seatrial.io.detectors import read_detector, read_history
from seatrial.io.documents import read_toml
from seatrial.io.estimators import read_estimator
from seatrial.io.graphs import read_edges
from seatrial.io.harm_records import read_harm_records
from seatrial.io.images import ImageFolder
from seatrial.io.labelled_replies import read_labelled_replies, read_labels
from seatrial.io.loop_logs import read_loop_log
from seatrial.io.networks import read_network
from seatrial.io.points import PointFormat, read_point_sets, read_points, stream_point_sets
from seatrial.io.questions import read_questions
from seatrial.io.records import read_records, read_text
from seatrial.io.routing_logs import read_routing_logs
from seatrial.io.scores import read_scores
from seatrial.io.tables import TableFormat, read_chunks, read_table

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")

READERS = {
    read.__name__: read
    for read in (
        *(seatrial.load, read_answerer, read_certificate, read_detector, read_history, read_estimator, read_network),
        *(read_pairs, read_policy, read_prompts, read_harm_records, read_labelled_replies, read_labels),
        *(read_questions, read_records, read_edges, read_points, read_table, read_text, ImageFolder),
    )
} | {
    "read_chunks": lambda path: list(read_chunks(path)),
    "read_loop_log": partial(read_loop_log, stated=TableFormat(), columns={}),
    "read_point_sets": lambda path: read_point_sets([path, path], PointFormat()),
    "read_routing_logs": lambda path: read_routing_logs([path], TableFormat()),
    "read_scores": partial(read_scores, stated=TableFormat()),
    "read_toml": partial(read_toml, noun="a suite"),
    "stream_point_sets": lambda path: stream_point_sets([path, path], PointFormat()),
}


class PathLike:
    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return os.fspath(self.path)


def outcome(read, path):
    try:
        return re.sub("0x[0-9a-f]+", "", repr(read(path)))
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_answers_a_string_or_a_path_like_as_it_does_a_path(tmp_path, reader):
    files = {
        "numbers.csv": "source,target,round,audited\n1,2,0,0.5\n3,4,1,0.7\n",
        "records.csv": "prompt,reply,label,expect,chosen,rejected,question,answer\nHi,No,refuses,refuse,a,b,Why?,So\n",
        "routes.csv": "query,model,quality,cost\nHi,small,1,0.5\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    for path in (tmp_path / name for name in (*files, "missing.csv")):
        assert len({outcome(READERS[reader], kind(path)) for kind in (type(path), str, PathLike)}) == 1
