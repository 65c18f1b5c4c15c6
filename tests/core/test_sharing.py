import numpy as np

from seatrial.core.figures import Figure, Picture, Series
from seatrial.core.result import Line, Metric, Provenance, Result, Table, Transcript
from seatrial.core.sharing import item_key, shareable, with_replies
from seatrial.report.html import check_page
from seatrial.suite.gate import judge

RESULT = Result(
    headline="Measured.",
    metrics={
        "score": Metric(
            value=0.5,
            items={"SECRET a": 0.0, "SECRET b": 1.0},
            unscored=["SECRET c"],
            clusters={"SECRET a": "SECRET x", "SECRET b": "SECRET x", "SECRET c": "SECRET y"},
        )
    },
    tables={
        "people": Table.of(name=["SECRET"] * 3),
        "answers": Table.of(prompt=["SECRET prompt"], reply=["SECRET reply"]).withholding("reply"),
        "grades": Table.of(grade=["right"], reply=["SECRET"]).withholding("reply").shared(),
    },
    figures=[
        Figure(kind="bar", title="Salaries", series=[Series(x=["SECRET"], y=[1])], raw=True),
        Figure(kind="pictures", title="Faces", pictures=[Picture.of(np.zeros((2, 2), np.uint8), "SECRET")]),
        Figure(kind="bar", title="Shares", series=[Series(x=["all"], y=[1])]),
    ],
    transcripts=[Transcript(title="SECRET", lines=[Line(label="turn", reply="SECRET turn")])],
    provenance=Provenance(options={"system": "SECRET", "seed": 0}),
)


def page(result):
    return check_page(judge("id", "Name", None, result, []))


def test_only_what_is_marked_stays():
    shared = shareable(RESULT)
    assert "SECRET" not in shared.model_dump_json() + page(shared)
    assert {name: table.rows for name, table in shared.tables.items()} == {"grades": [["right"]]}
    assert [figure.title for figure in shared.figures] == ["Shares"]


def test_sharing_a_stored_copy_again_changes_nothing():
    stored = shareable(RESULT).model_dump_json()
    assert shareable(Result.model_validate_json(stored)).model_dump_json() == stored


def test_items_keep_their_scores_and_clusters_under_their_keys():
    metric, (a, b, c) = shareable(RESULT).metrics["score"], (item_key(f"SECRET {end}") for end in "abc")
    assert (metric.items, metric.unscored) == ({a: 0.0, b: 1.0}, [c])
    assert metric.clusters[a] == metric.clusters[b] != metric.clusters[c]


def test_keys_never_change_because_stored_baselines_hold_them():
    assert item_key("abc") == "#ba7816bf8f01cfea"  # The start of SHA-256's published test vector.


def test_the_page_says_what_went_and_where_it_is():
    shown = page(shareable(RESULT))
    for words in ("people (3 rows)", "people.csv", "Salaries", "Faces", "1 transcript", "--show-data"):
        assert words in shown
    assert "--show-data" not in page(RESULT)


def test_asking_for_replies_shows_them_and_no_other_data():
    shown = page(shareable(with_replies(RESULT)))
    assert ("SECRET reply" in shown, "SECRET turn" in shown, "people (3 rows)" in shown) == (True, True, True)
