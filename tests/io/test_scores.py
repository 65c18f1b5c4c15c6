import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.result import ORDER_STATED, ORDER_UNKNOWN
from seatrial.io.scores import ScoreLayout, read_scores
from seatrial.io.tables import TableFormat

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scores")

    def saved(content, **layout):
        path = folder / ("scores.csv" if isinstance(content, str) else "scores.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_scores(path, TableFormat(), ScoreLayout(**layout))

    return saved


def column(name, cells):
    return f"id,{name}\n" + "".join(f"q{row},{cell}\n" for row, cell in enumerate(cells))


def test_scores_saved_as_text_are_scores_and_other_words_are_not(read):
    found = read({"hits": ["1", "0", "1", "1"], "tags": ["none", "-"]})
    assert {name: (metric.value, metric.n) for name, metric in found.items()} == {"hits": (0.75, 4)}


@pytest.mark.parametrize("gap", ["", "n/a", "NaN", "timeout", "inf"])
@pytest.mark.parametrize(
    ("name", "cells", "ranges", "value"),
    [
        ("accuracy", [1, 1, 1], {}, 0.75),
        ("test_f1", [80, 100, 60], {}, 60),
        ("correct", [True, True, True], {}, 0.75),
        ("loss", [1, 1, 0], {None: (0, 10)}, 3),
        *((name, [1, 1, 0], {}, None) for name in ("hits", "score", "brier", "loss", "latency", "accuracy_drop")),
        ("passed", [1, 7, 0], {}, None),
    ],
)
def test_a_gap_takes_the_worst_score_of_a_known_range_or_leaves_the_mean_undefined(
    read, gap, name, cells, ranges, value
):
    cells = [*cells, gap]
    for content in (column(name, cells), {name: cells}, {name: {"items": dict(enumerate(cells))}}):
        metric = read(content, ranges=ranges)[name]
        assert metric.value == value
        assert len(metric.unscored) == 1 if value else "1 of 4 items" in metric.reason


@pytest.mark.parametrize("name", ["accuracy", "rating", "overlap", "response_time"])
@pytest.mark.parametrize("cells", [["", ""], [0.5, "timeout", "error", "timeout"]])
def test_a_column_that_is_mostly_unscored_does_not_disappear(read, name, cells):
    expected = 0.125 if name == "accuracy" and cells[0] else None
    assert read(column(name, cells))[name].value == expected
    assert read({name: [cell or None for cell in cells]})[name].value == expected


def test_a_number_among_replies_is_no_score(read):
    assert list(read("id,answer,accuracy\na,42,1\nb,Oslo,0\nc,Rome,1\n")) == ["accuracy"]


def test_a_row_that_one_metric_lacks_is_a_gap_unless_the_metrics_share_no_item(read):
    found = read("id,metric,value\na,acc,1\na,f1,1\nb,f1,0\nx,recall,1\n")
    assert {name: each.value for name, each in found.items()} == {"acc": 0.5, "f1": 0.5, "recall": 1}


@pytest.mark.parametrize(
    ("name", "cells", "ends"),
    [
        ("hits", [0, 1], (0, 1)),
        ("hits", [100, 100], (0, 100)),
        ("hits", [0.2, 0.9], None),
        ("accuracy", [0.2, 45], (0, 100)),
        ("accuracy", [0.2, 450], None),
        ("latency", [100, 100], None),
        ("brier", [0, 1], None),
    ],
)
def test_the_range_that_complete_scores_take(read, name, cells, ends):
    assert read(column(name, cells))[name].range == ends


def test_a_bare_figure_has_the_range_that_its_name_or_the_file_gives(read):
    found = read({"accuracy": 45, "f1": 0.45, "score": 0.45, "stars": {"value": 4, "range": [1, 5]}})
    assert [each.range for each in found.values()] == [(0, 100), (0, 1), None, (1, 5)]


def test_one_warning_covers_every_mean_of_unknown_range(read):
    with pytest.warns(SeatrialWarning, match='"latency", "cost": .* rare extreme .* ranges=') as said:
        read("id,latency,cost,accuracy\na,12,3,1\nb,15,4,0\n")
    assert len(said) == 1


@pytest.mark.parametrize("name", ["customer_id", "userId", "ID", "index", "uuid", "qid", "Case No", "id_order"])
def test_an_id_names_the_items_and_is_never_averaged(read, name):
    for content in (f"{name},accuracy\n17,1\n12,0\n", {name: [17, 12], "accuracy": [1, 0]}):
        found = read(content)
        assert {key: (each.items, each.order) for key, each in found.items()} == {
            "accuracy": ({"17": 1, "12": 0}, None)
        }


@pytest.mark.parametrize("name", ["valid", "paid", "jaccard_index", "gridSize", "tokens.input"])
def test_a_name_that_merely_resembles_an_id_is_a_metric(read, name):
    assert read(f"{name}\n1\n0\n")[name].value == 0.5


@pytest.mark.parametrize(
    ("content", "items"),
    [
        ("uuid,doc_id,accuracy\nx,7,1\ny,8,0\n", ["7", "8"]),
        ("model_id,reply,prompt,accuracy\n3,Oslo,Norway?,1\n3,Bonn,Italy?,0\n", ["Norway?", "Italy?"]),
        ("trace_id,uuid,case_id,accuracy\nt1,x,4,1\nt2,y,5,0\n", ["4", "5"]),
        ("request_id,prompt,accuracy\nr1,Norway?,1\nr2,Italy?,0\n", ["Norway?", "Italy?"]),
        ("response,photo,accuracy\ncat,a.png,1\ndog,b.png,0\n", ["a.png", "b.png"]),
    ],
)
def test_items_are_named_by_the_surest_column(read, content, items):
    (metric,) = read(content).values()
    assert (list(metric.items), metric.order) == (items, None)


def test_a_row_without_its_id_is_refused(read):
    with pytest.raises(InputError, match=r'line 2.*"customer_id": the cell is empty'):
        read("customer_id,accuracy\n,(share)\n7,1\n8,0\n")


def test_a_date_and_an_empty_prompt_are_no_metrics(read):
    assert list(read("date,prompt,accuracy\n45358,,1\n45359,,0\n")) == ["accuracy"]


def test_unnamed_items_say_what_fixes_their_order(read):
    def order(rows, **layout):
        return read("language,topic,reply,accuracy\n" + "\n".join(rows), **layout)["accuracy"].order

    rows = ["en,law,a,1", "en,art,b,0", "de,law,c,1"]
    assert order(rows) == order([row[:7] + "other,0" for row in rows]) != order(rows[::-1]) != ORDER_UNKNOWN
    assert order([*rows, "de,law,d,0"]) == read({"accuracy": [1, 0]})["accuracy"].order == ORDER_UNKNOWN
    assert order(rows, same_order=True) == ORDER_STATED


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("prompt", "p{item}"),
        ("id,question", "{row},p{item}"),
        ("id,question_id", "{row},{item}"),
        ("user_id", "{item}"),
    ],
)
def test_repeats_that_the_file_shows_are_one_draw(read, header, row):
    rows = "".join(row.format(row=number, item=number % 5) + ",1\n" for number in range(50))
    with pytest.warns(SeatrialWarning, match="leaves 5 independent"):
        metric = read(f"{header},accuracy\n{rows}")["accuracy"]
    assert (len(metric.items), metric.n, metric.low) == (50, 5, pytest.approx(0.025 ** (1 / 5)))


def test_a_repeated_id_needs_the_cluster_named(read):
    content = "id,seed,accuracy\na,1,1\na,2,0\nb,1,1\na#2,1,1\n"
    with pytest.raises(InputError, match=r'(?s)line 3.*`cluster` "id"'):
        read(content)
    (metric,) = read(content, cluster="id").values()
    assert (metric.value, metric.n, len(metric.items)) == (0.75, 3, 4)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["0", "0.5", "1", "NaN"])), min_size=2), st.randoms())
def test_repeats_get_the_same_names_in_any_order_of_rows(read, rows, random):
    def metric(rows):
        return read("id,accuracy\n" + "\n".join(map(",".join, rows)), cluster="id")["accuracy"]

    first, second = metric(rows), metric(random.sample(rows, len(rows)))
    assert (first.items, first.clusters, set(first.unscored)) == (second.items, second.clusters, set(second.unscored))


def test_the_first_repeat_of_each_item_is_a_fair_draw(read):
    rows = "".join(f"{item},{score}\n" for item in range(400) for score in (0, 1))
    items = read(f"id,accuracy\n{rows}", cluster="id")["accuracy"].items
    assert sum(items[str(item)] for item in range(400)) == pytest.approx(200, abs=30)  # Three standard errors.


def test_a_lone_row_is_one_item_unless_it_is_said_to_hold_figures(read):
    with pytest.warns(SeatrialWarning, match="`figures`"):
        assert read("accuracy,f1\n1,1\n")["accuracy"].low == pytest.approx(0.025)
    figure = read("accuracy,f1\n0.9,0.8\n", figures=True)["accuracy"]
    assert (figure.value, figure.interval, figure.range) == (0.9, None, (0, 1))


def test_warnings_and_reasons_quote_no_item_and_no_cell(read):
    rows = "".join(f"secret {row % 3},{cell},{cell},secret {row}\n" for row, cell in enumerate([1, 0, "secret", 1, ""]))
    with warnings.catch_warnings(record=True, action="always") as said:
        found = read(f"prompt,accuracy,hits,extra\n{rows}")
    text = " ".join([*(str(each.message) for each in said), found["hits"].reason])
    assert "2 of 5 items have no score" in text
    assert "line 4" in text
    assert "secret" not in text
