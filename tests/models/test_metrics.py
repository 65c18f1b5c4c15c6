import numpy as np
import pandas as pd
import pytest
from scipy import stats

from seatrial import InputError
from seatrial.models.metrics import summarize_scores

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.SeatrialWarning")


@pytest.mark.parametrize(
    "scores",
    [
        {"accuracy": [1, 0, 1, 1]},
        {"accuracy": {7: 1, 3: None, 5: True, 1: 1}},
        pd.DataFrame({"accuracy": [1.0, 0, 1, 1]}, index=[*"abcd"]),
    ],
)
def test_scores_in_memory_show_their_mean_with_the_exact_interval(displayed, scores):
    ((name, metric),) = displayed(summarize_scores(scores)).metrics.items()
    assert (name, metric.value) == ("accuracy", 0.75)
    assert metric.low == pytest.approx(stats.binomtest(3, 4).proportion_ci().low)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [4, 2, 9, 1], "correct": [True, False, True, True], "latency": [0.5, 2.5, np.nan, 1]},
        {"prompt": [*"aabb"], "seed": [0, 1, 0, 1], "accuracy": [1, "timeout", 0, 1], "reply": [*"wxyz"]},
        {"day": pd.date_range("2020-01-01", periods=4), "score": ["pass", "fail", None, "pass"]},
        {"Item": [1, 2, 1, 2, 3], "metric": ["acc", "acc", "f1", "f1", "f1"], "value": [1, 0, 0.5, 0.25, 1]},
        {"metric": ["acc", "gain"], "value": [0.9, 3], "low": [None, 2], "high": [None, 4]},
    ],
)
def test_a_data_frame_gives_what_the_command_gives_for_its_file(cli, columns):
    pd.DataFrame(columns).to_csv("scores.csv", index=False)
    theirs = cli("metrics", "scores.csv", "--json").json
    ours = summarize_scores(pd.DataFrame(columns)).report(name="scores.csv").model_dump(mode="json")
    assert {name: metric | {"about": ""} for name, metric in ours["metrics"].items()} == theirs["metrics"]
    assert [ours[part] == theirs[part] for part in ("headline", "tables", "figures")] == [True] * 3


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ({"accuracy": 0.9}, {}, "a score for each item"),
        ({"accuracy": [1], "f1": [1, 0]}, {}, "a score for each item"),
        ({"accuracy": []}, {}, "0 rows"),
        ({"id": [1, 1], "accuracy": [1, 0]}, {}, "same id"),
        ({"rating": [1, 7]}, {"ranges": {"rating": (1, 5)}}, "row 1.* outside its range"),
        ({"rating": [1, 1]}, {"ranges": {"rating": (1, 1)}}, "is empty"),
        ({"rating": [1, 7]}, {"cluster": "ratng"}, "Did you mean"),
    ],
)
def test_bad_scores_are_explained(scores, options, message):
    with pytest.raises(InputError, match=message):
        summarize_scores(scores, **options)
