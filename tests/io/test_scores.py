import json

import pytest

from seatrial.io.scores import read_scores
from seatrial.io.tables import TableFormat


def scores(tmp_path, document):
    (tmp_path / "scores.json").write_text(json.dumps(document))
    return read_scores(tmp_path / "scores.json", TableFormat())


def test_scores_saved_as_text_are_scores_and_other_words_are_not(tmp_path):
    found = scores(tmp_path, {"hits": ["1", "0", "1", "1"], "tags": ["none", "-"]})
    assert {name: (metric.value, metric.n) for name, metric in found.items()} == {"hits": (0.75, 4)}


@pytest.mark.parametrize("gap", [None, "n/a", ""])
def test_a_gap_among_scores_leaves_the_mean_undefined(tmp_path, gap):
    assert "1 of 3 items" in scores(tmp_path, {"hits": [1, gap, 0]})["hits"].reason


def test_a_count_with_a_decimal_point_is_a_count(tmp_path):
    figures = {"acc,none": 0.5, "acc_stderr,none": 0.01}
    assert scores(tmp_path, {"results": {"arc": figures}, "n-samples": {"arc": {"effective": 9.0}}})["arc.acc"].n == 9
